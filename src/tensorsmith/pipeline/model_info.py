"""A summary of a model: its inputs, its outputs and its operators."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.parameters import described_shape
from tensorsmith.compiler.graph.patterns import is_view
from tensorsmith.compiler.graph.rewrite import all_graphs
from tensorsmith.compiler.ir.sizes import same_shape

# Their first operand and their result are a batch, channels, and then the axes of an image.
_ON_IMAGES = (ops.conv, ops.max_pool, ops.average_pool)
_LAYOUTS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}


def model_info(graph: Graph) -> dict[str, Any]:
    images = _images(graph)

    def describe(name: str, value: Value) -> dict[str, Any]:
        shape = list(described_shape(value))
        layout = _LAYOUTS.get(value.ndim, "") if value in images else ""
        return {"name": name, "shape": shape, "dtype": str(value.dtype), "layout": layout}

    counts = Counter(node.operator.name for one in all_graphs(graph) for node in one.nodes)
    inputs = len(graph.inputs)
    return {
        "inputs": [describe(value.name, value) for value in graph.inputs],
        "outputs": [describe(name, value) for name, value in graph.outputs.items()],
        "nodes": {"total": inputs + counts.total(), "input": inputs, **counts},
    }


def _images(graph: Graph) -> set[Value]:
    """The values that a convolution or a pool sees, and those that keep their axes."""
    windows = [node for node in graph.nodes if node.operator in _ON_IMAGES]
    images = {value for node in windows for value in (node.inputs[0], node.outputs[0])}
    for node in (*graph.nodes, *reversed(graph.nodes)):
        if not images.isdisjoint(alike := _alike(node)):
            images.update(alike)
    return images


def _alike(node: Node) -> list[Value]:
    """The result, and the operands whose axes mean the same."""
    if is_view(node) or node.subgraphs:
        return []
    result = node.outputs[0]
    return [
        result,
        *(x for x in node.inputs if same_shape(x.shape, result.shape) and not x.is_constant),
    ]
