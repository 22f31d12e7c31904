"""`tensorsmith check`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tensorsmith as ts
from tensorsmith.cli.common_flags import Params
from tensorsmith.cli.compile_flags import CompileFlags, Model, compiles
from tensorsmith.cli.display import printable, showing_progress
from tensorsmith.cli.input_flags import Inputs, read_inputs
from tensorsmith.cli.opening import open_library
from tensorsmith.common.errors import ArgumentError
from tensorsmith.measure.comparison import describe

if TYPE_CHECKING:
    from tensorsmith.measure.checking.output_check import Report


@compiles
def command(
    flags: CompileFlags,
    model: Model,
    library: Annotated[
        Path | None,
        typer.Argument(help="Its library.  [default: compile it now]", readable=False),
    ] = None,
    inputs: Inputs = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="The error allowed, relative to an element or its tensor's usual size.  "
            "[default: 1e-4; 1e-2 for float16 models]"
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the inputs that are not given.")] = 0,
    params: Params = None,
) -> None:
    """Compare with the model's own runtime. For ONNX, name the first layer that differs."""
    from tensorsmith.measure.checking.peers import open_check

    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ArgumentError(f"--tolerance must be a number from 0 up, got {tolerance}")
    if params and not library:
        raise ArgumentError("--params needs the library that it was exported with")
    with showing_progress() as progress:
        module = open_library(library, None, None) if library else None
        if module and params:
            module.load_params(params)
        # A layer is at fault only on the device that the library is for.
        usual = ts.Target(module._image.device) if module else None
        options = replace(flags.options(model, flags.machine(usual)), state=None)
        check = open_check(
            model, partial(flags.compile, options=options, progress=progress), module
        )
        given = read_inputs(inputs, check.parameters) | check.typed(options.constants or {})
        report = check.run(given, options.shapes or {}, tolerance, seed)
    for line in _lines(report):
        print(printable(line))
    if not report.agrees:
        raise typer.Exit(1)


def _lines(report: Report) -> list[str]:
    lines = [f"input {name}: {describe(x)}" for name, x in report.inputs.items()]
    lines += [f"output {output.name}: {output.detail}" for output in report.outputs]
    lines += [f"note: {note}" for note in report.notes]
    if report.first:
        layer, tensor = report.first
        lines += [f"first layer that differs: {layer}", f"  {tensor.name}: {tensor.detail}"]
    verdict = "ok: agrees with" if report.agrees else "MISMATCH: differs from"
    return [*lines, f"{verdict} {report.reference} at a tolerance of {report.tolerance:g}"]
