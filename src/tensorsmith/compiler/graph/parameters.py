"""A graph's inputs and outputs, in the terms in which a library describes its own."""

from __future__ import annotations

from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.runtime.description import Parameter


def described_shape(value: Value) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in value.shape)


def parameters_of(graph: Graph) -> list[Parameter]:
    return [Parameter(value.name, value.dtype, described_shape(value)) for value in graph.inputs]
