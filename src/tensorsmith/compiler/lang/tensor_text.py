"""Tensor expressions as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorsmith.compiler.ir.names import Names
from tensorsmith.compiler.ir.printer import Printer
from tensorsmith.compiler.lang.operations import ComputeOp, LoopOp, Tensor, operations


def format_tensors(tensors: Sequence[Tensor], names: Names | None = None) -> str:
    """The definitions behind `tensors`. Texts that are equal define equal values."""
    return "\n".join(_lines(tensors, Printer(names or Names())))


def _lines(tensors: Sequence[Tensor], printer: Printer) -> Iterator[str]:
    for op in operations(tensors):
        yield from map(printer.declaration, op.outputs)
        if isinstance(op, LoopOp):
            yield from printer.indented(op.body)
        elif isinstance(op, ComputeOp):
            indices = printer.exprs(op.axis) or "()"
            for tensor, value in zip(op.outputs, op.body, strict=True):
                yield f"    {printer.name(tensor)}[{indices}] = {printer.expr(value)}"
            if (reducer := op.reducer) and not reducer.is_builtin:
                operands = printer.exprs(reducer.left + reducer.right)
                results, start = printer.exprs(reducer.results), printer.exprs(reducer.identities)
                yield f"    where {reducer.name}({operands}) = ({results}), starting from ({start})"
    yield f"return {', '.join(map(printer.name, tensors))}"
