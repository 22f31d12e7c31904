"""The statements at the heart of a loop nest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorsmith.ir.expr import Expr, Load, Reducer, Var
from tensorsmith.ir.stmt import Let, Stmt, Store, block
from tensorsmith.ir.traverse import substituter


def assign(element: Load, value: Expr) -> Stmt:
    return Store(element.buffer, element.indices, value)


def accumulate(reducer: Reducer, elements: Sequence[Load], sources: Iterable[Expr]) -> Stmt:
    """One step of a reduction, which merges `sources` into `elements`."""
    operands = dict(zip((*reducer.left, *reducer.right), (*elements, *sources), strict=True))
    results = list(map(substituter(operands), reducer.results))
    if len(results) == 1:
        return assign(elements[0], results[0])
    # Every result reads the old accumulators, so all are computed before any is stored.
    lets = [Let(Var("next", result.dtype), result) for result in results]
    return block(*lets, *map(assign, elements, (let.var for let in lets)))
