"""Graphs as text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.graph.symbols import NamedSize
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.ir.names import Names
from tensorsmith.compiler.ir.printer import Printer
from tensorsmith.compiler.ir.traverse import free_variables


def format_graph(graph: Graph) -> str:
    printer = _GraphPrinter()
    lines = [line for one in (graph, *graph.siblings) for line in printer.lines(one)]
    # Printing the value of one named size can bring up another.
    for size in printer.named_sizes:
        lines.append(f"{printer.show(size)} = {printer.show(size.value)}")
    return "\n".join(lines)


class _GraphPrinter:
    def __init__(self) -> None:
        self._names = Names()
        self._printer = Printer(self._names)
        self._texts: dict[Expr, str] = {}
        self._seen: set[NamedSize] = set()
        self.named_sizes: list[NamedSize] = []

    def lines(self, graph: Graph) -> Iterator[str]:
        name = "graph" if graph.name == "main" else graph.name
        yield f"def {name}({', '.join(map(self._declare, graph.inputs))}):"
        for node in graph.nodes:
            operands = {name for name, _ in node.operator.operands(node.arguments)}
            arguments = (
                self.show(item) if name in operands else f"{name}={self.show(item)}"
                for name, item in node.arguments.items()
                if item is not None
            )
            call = f"{node.operator.name}({', '.join(arguments)})"
            comment = f"  # {node.label!r}" if node.label else ""
            yield f"    {', '.join(map(self._declare, node.outputs))} = {call}{comment}"
            for subgraph in node.subgraphs:
                yield from (f"        {line}" for line in self.lines(subgraph))
        for check in graph.checks.values():
            yield f"    require {self.show(check.condition)}, {check.message!r}"
        results = (f"{name!r}: {self.show(value)}" for name, value in graph.outputs.items())
        yield f"    return {{{', '.join(results)}}}"

    def show(self, item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(self.show, item))}]"
        if isinstance(item, Expr):
            return self._expr(item)
        if isinstance(item, Value):
            return self._names.of(item, item.name) if item.data is None else f"<{self._type(item)}>"
        if is_dataclass(item) and hasattr(item, "name"):
            return str(item.name)
        if is_dataclass(item):
            return type(item).__name__ + self.show([getattr(item, f.name) for f in fields(item)])
        return repr(item)

    def _expr(self, expr: Expr) -> str:
        if expr not in self._texts:
            self._texts[expr] = self._printer.expr(expr)
            for var in free_variables([expr]):
                if isinstance(var, NamedSize) and var not in self._seen:
                    self._seen.add(var)
                    self.named_sizes.append(var)
        return self._texts[expr]

    def _declare(self, value: Value) -> str:
        return f"{self.show(value)}: {self._type(value)}"

    def _type(self, value: Value) -> str:
        return f"{value.dtype}{self.show(value.shape)}"
