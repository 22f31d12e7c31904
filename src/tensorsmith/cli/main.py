"""The `tensorsmith` program: its commands, and how it ends when one fails."""

from __future__ import annotations

import signal
import sys
from typing import Annotated

import typer

from tensorsmith._version import __version__
from tensorsmith.cli import bench, check, compile, config, demo, inspect, profile, rpc, run, tune  # noqa: A004
from tensorsmith.cli.display import printable
from tensorsmith.errors import Error, ToolchainError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile")(compile.command)
app.command("run")(run.command)
app.command("inspect")(inspect.command)
app.command("check")(check.command)
app.command("bench")(bench.command)
app.command("profile")(profile.command)
app.command("tune")(tune.command)
app.add_typer(rpc.app, name="rpc")
app.command("config")(config.command)
app.command("demo")(demo.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorsmith {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile a model into one native library that needs only libc, and run it."""


def main() -> None:
    # Unwinding on SIGTERM removes the partial files that dying at once would leave.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="tensorsmith")
    except ToolchainError as error:
        # A compiler's messages point into the lines above them.
        sys.exit("\n".join(map(printable, f"error: {error}".split("\n"))))
    except Error as error:
        sys.exit(f"error: {printable(str(error))}")
    except MemoryError:
        sys.exit("error: out of memory")
