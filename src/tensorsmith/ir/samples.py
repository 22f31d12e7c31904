"""The values of indices at a few fixed points, which show most false claims to be false.

A failing proof tries everything before it gives up, so a counterexample saves most of its time.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tensorsmith.ir.expr import Binary, Const, Expr, Var
from tensorsmith.ir.polynomial import Polynomial

# None where the index has no value: it needs data, divides by zero, or is in an empty loop.
Samples: TypeAlias = tuple[int | None, ...]

POINTS = 8
_OPEN_RANGE = 200
_OPERATORS: dict[str, Callable[[int, int], int | None]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else None,
    "mod": lambda a, b: a % b if b else None,
    "min": min,
    "max": max,
}


def values_at(polynomial: Polynomial, points: list[int]) -> Iterator[int | None]:
    terms = [(c, [_samples(atom) for atom in m]) for m, c in polynomial.terms.items()]
    for point in points:
        products = [[c, *(atom[point] for atom in atoms)] for c, atoms in terms]
        known = all(None not in factors for factors in products)
        yield sum(map(math.prod, products)) if known else None  # type: ignore[arg-type]


def _samples(index: Expr) -> Samples:
    known: Samples | None = index.__dict__.get("_samples")
    if known is None:
        known = index.__dict__["_samples"] = _evaluate(index)
    return known


def _evaluate(index: Expr) -> Samples:
    match index:
        case Const(value):
            return (int(value),) * POINTS
        case Var(start=start, stop=stop):
            starts = (0,) * POINTS if start is None else _samples(start)
            stops = (_OPEN_RANGE,) * POINTS if stop is None else _samples(stop)
            return tuple(_pick(index, at, starts[at], stops[at]) for at in range(POINTS))
        case Binary(op, left, right) if op in _OPERATORS:
            pairs = zip(_samples(left), _samples(right), strict=True)
            return tuple(None if a is None or b is None else _OPERATORS[op](a, b) for a, b in pairs)
    return (None,) * POINTS


def _pick(var: Var, point: int, start: int | None, stop: int | None) -> int | None:
    """All variables are highest at one point, and all loops at their start at another."""
    if start is None or stop is None or stop <= start:
        return None
    if point == 0 or (point == 1 and var.stop is None):
        return stop - 1
    return start if point == 1 else start + hash((var.serial, point)) % (stop - start)
