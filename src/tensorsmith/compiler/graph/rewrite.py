"""The traversal that passes share: copy a graph, letting a rule replace any node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.symbols import roots
from tensorsmith.compiler.ir.expr import Var

# Given a node of the old graph, and its arguments in the new one, a rule gives the values that
# replace its outputs, or None to keep it.
Rule: TypeAlias = Callable[[Node, dict[str, Any]], Value | Sequence[Value] | None]


def interface_symbols(graph: Graph) -> set[Var]:
    """The symbols in the graph's checks and in the shapes of its outputs."""
    exprs = [size for value in graph.outputs.values() for size in value.shape]
    exprs += [expr for check in graph.checks.values() for expr in (check.condition, *check.details)]
    return roots(exprs)


def live_nodes(graph: Graph) -> list[Node]:
    """The nodes that some output or check depends on, for a value or a symbol, in order."""
    needed: set[Value | Var] = {*graph.outputs.values(), *interface_symbols(graph)}
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint((*node.outputs, *node.binds)):
            needed.update(node.inputs, roots(node.definition.symbols))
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


def rewrite(
    graph: Graph, rule: Rule = lambda node, arguments: None, into: Graph | None = None
) -> Graph:
    """A copy of `graph` without its dead nodes, and with `rule` applied to the others.

    Nodes that turn out equal are merged. A rule that needs the new graph supplies it as `into`.
    """
    new = into or graph.sibling()
    new.metadata, new.defaults, new.checks = graph.metadata, graph.defaults, dict(graph.checks)
    new.name, new.siblings, new.state = graph.name, graph.siblings, graph.state
    new.files_read, new.labels = graph.files_read, graph.labels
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
    new.keep(live_nodes(new))
    return new


def everywhere(run: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """Apply a pass to `graph` and to all the graphs inside and beside it."""
    result = run(graph)
    result.siblings = [everywhere(run, other) for other in graph.siblings]
    for node in result.nodes:
        node.subgraphs = tuple(everywhere(run, subgraph) for subgraph in node.subgraphs)
    return result


def all_graphs(graph: Graph) -> list[Graph]:
    """`graph` and all the graphs inside and beside it."""
    found = [graph, *graph.siblings]
    for current in found:
        found += [subgraph for node in current.nodes for subgraph in node.subgraphs]
    return found
