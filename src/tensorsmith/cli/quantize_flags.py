"""The options of `compile` that quantise a model first."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.input_flags import read_inputs
from tensorsmith.common.errors import ArgumentError
from tensorsmith.measure.array_files import NUMPY_SUFFIXES, array_files

if TYPE_CHECKING:
    from tensorsmith.common.target import Target
    from tensorsmith.compiler.driver.options import Progress
    from tensorsmith.compiler.graph.graph import Graph
    from tensorsmith.quantize import Quantized

# Photos are refused: unless they are prepared as in use, they give the wrong ranges.
_SUFFIXES = (*NUMPY_SUFFIXES, ".pb")


class Precision(StrEnum):
    INT8 = "int8"


Quantize = Annotated[
    Precision | None, typer.Option(help="Quantise the model. Convolutions need --calibration.")
]
Calibration = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="DATA",
        help="Typical inputs: a .npy or .npz file of stacked samples, or a folder of such files.",
        readable=False,
    ),
]
Mixed = Annotated[
    bool, typer.Option(help="Keep in float32 the layers where int8 is slower or errs too much.")
]
MaxError = Annotated[
    float | None, typer.Option(help="The outputs' largest relative error.  [default: 0.05]")
]
Keep = Annotated[
    list[str] | None, typer.Option(metavar="LAYER", help="A layer that is not to be quantised.")
]


def require_consistent(
    quantize: Quantize, calibration: Calibration, mixed: bool, max_error: MaxError, keep: Keep
) -> None:
    if quantize and not calibration and max_error is not None:
        raise ArgumentError("--max-error needs typical inputs", hint="give --calibration DATA")
    if not quantize and (calibration or keep or not mixed or max_error is not None):
        raise ArgumentError("options for quantising are given", hint="add --quantize int8")
    if not mixed and max_error is not None:
        raise ArgumentError("--max-error has no effect with --no-mixed")


def quantized(
    graph: Graph,
    target: Target,
    calibration: Sequence[Path],
    mixed: bool,
    max_error: MaxError,
    keep: Keep,
    progress: Progress,
) -> Quantized:
    from tensorsmith.compiler.graph.parameters import parameters_of
    from tensorsmith.quantize.quantizer import MAX_ERROR, quantize

    parameters = parameters_of(graph)
    files = [file for path in calibration for file in array_files(path, _SUFFIXES)]
    batches = [read_inputs([str(file)], parameters) for file in files]
    data = batches if calibration else None
    limit = MAX_ERROR if max_error is None else max_error
    return quantize(
        graph, data, target, mixed=mixed, max_error=limit, keep=keep or (), progress=progress
    )
