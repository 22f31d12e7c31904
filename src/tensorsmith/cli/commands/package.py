"""`tensorsmith package`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tensorsmith.cli.common_flags import Params, output_flag
from tensorsmith.cli.display import format_bytes, printable


def command(
    library: Annotated[Path, typer.Argument(help="A compiled library.", readable=False)],
    name: Annotated[
        str | None, typer.Option(help="What Python imports it as.  [default: the library's name]")
    ] = None,
    version: Annotated[str, typer.Option(help="The wheel's version.")] = "0.1.0",
    output: Annotated[Path, output_flag("The folder for the wheel.")] = Path("dist"),
    params: Params = None,
) -> None:
    """Write a wheel that runs a library with NumPy alone."""
    from tensorsmith.cli.wheels import write_wheel

    wheel = write_wheel(library, params, library.stem if name is None else name, version, output)
    print(printable(f"wrote {wheel} ({format_bytes(wheel.stat().st_size)})"))
