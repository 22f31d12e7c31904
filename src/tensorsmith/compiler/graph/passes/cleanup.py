"""Small passes that put a graph into the form that later ones expect."""

from __future__ import annotations

from typing import Any

from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.patterns import pattern
from tensorsmith.compiler.graph.rewrite import rewrite
from tensorsmith.compiler.ops.movement import copy


def drop_identities(graph: Graph) -> Graph:
    """Remove the views that change nothing, which would otherwise end an epilogue."""

    def rule(node: Node, arguments: dict[str, Any]) -> Value | None:
        shape = pattern(node)
        trivial = len(node.inputs) == 1 and shape.view is not None and shape.reads_in_place(0)
        if not trivial:
            return None
        _, operand = next(node.operator.operands(arguments))
        return operand  # type: ignore[no-any-return]

    return rewrite(graph, rule)


def separate_outputs(graph: Graph) -> Graph:
    """Give each output a node of its own that writes it, even an input or a repeated value."""
    result = rewrite(graph)
    written: set[Value] = set()
    for name, value in result.outputs.items():
        if value.producer is None or value.producer.subgraphs or value in written:
            arguments = copy.bind(value)
            node = Node(copy, arguments, copy.define(arguments), (value,), "")
            (result.outputs[name],) = result.add(node, share=False)
        written.add(value)
    return result
