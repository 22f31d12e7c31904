"""Graphs as text."""

from __future__ import annotations

from typing import Any

from tensorsmith.graph.graph import Graph, Value
from tensorsmith.ir.names import Names


def format_graph(graph: Graph) -> str:
    names = Names()

    def show(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(show, item))}]"
        if not isinstance(item, Value):
            return repr(item)
        return names.of(item, item.name) if item.data is None else f"<{_type(item)}>"

    def declare(value: Value) -> str:
        return f"{show(value)}: {_type(value)}"

    lines = [f"def graph({', '.join(map(declare, graph.inputs))}):"]
    for node in graph.nodes:
        operands = {name for name, _ in node.operator.operands(node.arguments)}
        arguments = (
            show(item) if name in operands else f"{name}={show(item)}"
            for name, item in node.arguments.items()
            if item is not None
        )
        call = f"{node.operator.name}({', '.join(arguments)})"
        comment = f"  # {node.label!r}" if node.label else ""
        lines.append(f"    {', '.join(map(declare, node.outputs))} = {call}{comment}")
        for subgraph in node.subgraphs:
            lines += [f"        {line}" for line in format_graph(subgraph).splitlines()]
    results = (f"{name!r}: {show(value)}" for name, value in graph.outputs.items())
    return "\n".join([*lines, f"    return {{{', '.join(results)}}}"])


def _type(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"
