"""`tensorsmith check`."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tensorsmith as ts
from tensorsmith.cli.display import printable, showing_progress
from tensorsmith.cli.inputs import Constants, Inputs, read_constants, read_inputs
from tensorsmith.cli.options import Shapes, parse_shapes
from tensorsmith.errors import ArgumentError

if TYPE_CHECKING:
    from tensorsmith.checking.check import Report


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX file.", readable=False)],
    library: Annotated[
        Path | None,
        typer.Argument(help="Its library.  [default: compile it now]", readable=False),
    ] = None,
    inputs: Inputs = None,
    shape: Shapes = None,
    constant: Constants = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="The error allowed, relative to a tensor's largest magnitude.  "
            "[default: 1e-4; 1e-2 for float16 models]"
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the inputs that are not given.")] = 0,
) -> None:
    """Compare with ONNX Runtime or onnx.reference, and name the first layer that differs."""
    from tensorsmith.checking.check import Check

    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ArgumentError(f"--tolerance must be a number from 0 up, got {tolerance}")
    shapes, constants = parse_shapes(shape), read_constants(constant)
    with showing_progress() as progress:
        module = ts.load_module(library) if library else None
        # A layer is at fault only on the device that the library is for.
        target = module._image.device if module else "cpu"
        options: dict[str, Any] = {"shapes": shapes, "constants": constants, "progress": progress}
        check = Check(model, partial(ts.compile, target=target, **options), module)
        given = read_inputs(inputs, check.parameters) | check.typed(constants)
        report = check.run(given, shapes, tolerance, seed)
    for line in _lines(report):
        print(printable(line))
    if not report.agrees:
        raise typer.Exit(1)


def _lines(report: Report) -> list[str]:
    lines = [f"input {name}: {x.dtype}{list(x.shape)}" for name, x in report.inputs.items()]
    lines += [f"output {output.name}: {output.detail}" for output in report.outputs]
    lines += [f"note: {note}" for note in report.notes]
    if first := report.first:
        lines.append(f"first layer that differs: {first.layer}")
        lines.append(f"  {first.comparison.name}: {first.comparison.detail}")
    verdict = "ok: agrees with" if report.agrees else "MISMATCH: differs from"
    return [*lines, f"{verdict} {report.reference} at a tolerance of {report.tolerance:g}"]
