"""What `profile` and `tune` share: their options, and a model with its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.inputs import read_inputs
from tensorsmith.cli.options import parse_shapes

if TYPE_CHECKING:
    from tensorsmith.graph.graph import Graph
    from tensorsmith.profiling.devices import Arrays

Model = Annotated[Path, typer.Argument(help="An ONNX, .pt2 or MXNet file.", readable=False)]
TuningLog = Annotated[
    Path | None, typer.Option(metavar="LOG", help="A log that `tune` wrote.", readable=False)
]
Winograd = Annotated[bool, typer.Option(help="Allow Winograd's convolution, as in `compile`.")]


def read_model(
    path: Path, shapes: Sequence[str] | None, inputs: Sequence[str] | None
) -> tuple[Graph, Arrays]:
    from tensorsmith.frontends import import_model
    from tensorsmith.graph.parameters import parameters_of
    from tensorsmith.profiling.inputs import complete_inputs

    graph = import_model(path, parse_shapes(shapes))
    return graph, complete_inputs(graph, read_inputs(inputs, parameters_of(graph)))
