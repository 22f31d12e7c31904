"""`tensorsmith compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

import tensorsmith as ts
from tensorsmith.cli.display import format_bytes, printable, showing_progress
from tensorsmith.cli.options import Shapes, parse_shapes
from tensorsmith.errors import ArgumentError
from tensorsmith.files import require_writable


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX file.", readable=False)],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The library to write.  [default: MODEL.so, here]",
            readable=False,
        ),
    ] = None,
    target: Annotated[str, typer.Option(help="cpu (this machine), or a triple.")] = "cpu",
    cpu: Annotated[str | None, typer.Option(help="The processor, such as x86-64-v2.")] = None,
    shape: Shapes = None,
    winograd: Annotated[
        bool, typer.Option(help="Faster 3x3 convolutions, which spread a NaN over a 4x4 tile.")
    ] = True,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print nothing but errors.")] = False,
) -> None:
    """Compile a model into a library."""
    start = time.perf_counter()
    output = output or Path(f"{model.stem}.so")
    if output.exists() and model.exists() and output.samefile(model):
        raise ArgumentError(f"the output {output} would replace the model")
    require_writable(output)
    with showing_progress(quiet=quiet) as progress:
        module = ts.compile(
            model,
            ts.Target(target, cpu=cpu),
            shapes=parse_shapes(shape),
            winograd=winograd,
            progress=progress,
        )
        module.export_library(output)
    if not quiet:
        size, seconds = format_bytes(output.stat().st_size), time.perf_counter() - start
        print(printable(f"wrote {output} ({size}) in {seconds:.1f} s"))
