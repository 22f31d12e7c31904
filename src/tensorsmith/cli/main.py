"""The `tensorsmith` program: its commands, and how it ends when one fails."""

from __future__ import annotations

import atexit
import gc
import sys
from importlib import import_module
from typing import Annotated

import typer

from tensorsmith._version import __version__
from tensorsmith.cli.commands import rpc
from tensorsmith.cli.display import printable
from tensorsmith.cli.stopping import stop_at_signals
from tensorsmith.common.errors import Error, ToolchainError
from tensorsmith.common.files import job

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = (
    "compile run generate chat serve transcribe inspect check bench profile tune package "
    "config demo"
)
for _name in _COMMANDS.split():
    app.command(_name)(import_module(f"tensorsmith.cli.commands.{_name}").command)
app.add_typer(rpc.app, name="rpc")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorsmith {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile a model into one native library that needs only libc, and run it."""
    context.with_resource(job())


def main() -> None:
    stop_at_signals()
    # Python's search for cycles would take a fifth of a short command, most of it on the way out.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="tensorsmith")
    except ToolchainError as error:
        # A compiler's messages point into the lines above them.
        sys.exit("\n".join(map(printable, f"error: {error}".split("\n"))))
    except Error as error:
        sys.exit(f"error: {printable(str(error))}")
    except MemoryError:
        sys.exit("error: out of memory")
