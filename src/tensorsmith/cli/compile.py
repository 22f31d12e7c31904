"""`tensorsmith compile`."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorsmith as ts
from tensorsmith.cli.display import format_bytes, printable, showing_progress
from tensorsmith.cli.inputs import read_array
from tensorsmith.cli.options import Shapes, parse_shapes
from tensorsmith.cli.timed import TuningLog
from tensorsmith.errors import ArgumentError
from tensorsmith.files import require_writable


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX or .pt2 file.", readable=False)],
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
    constant: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Fix an input's contents: numbers, or a .npy file."
        ),
    ] = None,
    params: Annotated[
        Path | None, typer.Option(help="Write the weights to this .params file, not the library.")
    ] = None,
    graph: Annotated[
        Path | None, typer.Option(help="With --params: write TVM's graph JSON here too.")
    ] = None,
    winograd: Annotated[
        bool, typer.Option(help="Faster 3x3 convolutions, which spread a NaN over a 4x4 tile.")
    ] = True,
    tuning: TuningLog = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print nothing but errors.")] = False,
) -> None:
    """Compile a model into a library."""
    start = time.perf_counter()
    output = output or Path(f"{model.stem}.so")
    for path in filter(None, (output, params, graph)):
        if path.exists() and model.exists() and path.samefile(model):
            raise ArgumentError(f"the output {path} would replace the model")
        require_writable(path)
    with showing_progress(quiet=quiet) as progress:
        module = ts.compile(
            model,
            ts.Target(target, cpu=cpu),
            shapes=parse_shapes(shape),
            constants=_constants(constant or []),
            winograd=winograd,
            tuning=tuning,
            progress=progress,
        )
        module.export_library(output, params=params, graph=graph)
    if not quiet:
        size, seconds = format_bytes(output.stat().st_size), time.perf_counter() - start
        print(printable(f"wrote {output} ({size}) in {seconds:.1f} s"))


def _constants(options: list[str]) -> dict[str, Any]:
    constants = {}
    for option in options:
        name, equals, text = option.partition("=")
        if not equals or name in constants:
            hint = "give each input once, as in axis=1, sizes=2,3 or mask=mask.npy"
            raise ArgumentError(f"cannot read --constant {option!r}", hint=hint)
        listed = f"[{text.rstrip(',')}]" if "," in text and not text.startswith("[") else text
        try:
            constants[name] = json.loads(listed.lower())
        except ValueError:
            constants[name] = read_array(text)
    return constants
