"""The traversal that passes share: copy a graph, letting a rule replace any node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorsmith.graph.graph import Graph, Node, Value

# Given a node of the old graph, and its arguments in the new one, a rule gives the values that
# replace its outputs, or None to keep it.
Rule: TypeAlias = Callable[[Node, dict[str, Any]], Value | Sequence[Value] | None]


def live_nodes(graph: Graph) -> list[Node]:
    """The nodes that some output depends on, in order."""
    needed = set(graph.outputs.values())
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def users(graph: Graph) -> dict[Value, list[Node | None]]:
    """Who reads each value. None stands for the graph's caller."""
    result: dict[Value, list[Node | None]] = {}
    for node in live_nodes(graph):
        for value in dict.fromkeys(node.inputs):
            result.setdefault(value, []).append(node)
    for value in graph.outputs.values():
        result.setdefault(value, []).append(None)
    return result


def rewrite(graph: Graph, rule: Rule = lambda node, arguments: None) -> Graph:
    """A copy of `graph` without its dead nodes, and with `rule` applied to the others."""
    new = Graph()
    new.metadata = graph.metadata
    values = {value: new.input(value.name, value.shape, value.dtype) for value in graph.inputs}
    readers = users(graph)

    def counterpart(value: Value) -> Value:
        if value not in values and value.data is not None:
            values[value] = new.shared_constant(value.data, value.name)
        return values[value]

    for node in live_nodes(graph):
        inputs = [counterpart(value) for value in node.inputs]
        with new.labelled(node.label):
            result = rule(node, node.operator.with_operands(node.arguments, inputs))
        outputs = new.adopt(node, inputs) if result is None else result
        values.update(
            zip(node.outputs, [outputs] if isinstance(outputs, Value) else outputs, strict=True)
        )
        # Forgetting a folded constant after its last use frees its memory.
        for value in node.inputs:
            if readers[value][-1] is node:
                values.pop(value, None)
    for name, value in graph.outputs.items():
        new.output(name, counterpart(value))
    new.nodes = live_nodes(new)
    return new
