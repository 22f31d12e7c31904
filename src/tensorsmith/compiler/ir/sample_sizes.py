"""The values of indices at fixed sample points, which show most false claims to be false.

A failing proof tries everything before it gives up, so a counterexample saves most of its time.
The points only ever cut such proofs short, so generated code does not depend on them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler.ir.expr import Binary, Expr, Var
from tensorsmith.compiler.ir.polynomial import Polynomial

# NaN where the index has no value: it needs data, divides by zero, or is in an empty loop.
Samples: TypeAlias = NDArray[np.float64]

# Enough that some satisfy the facts of several tails at once, such as `n % 6 == 5`.
POINTS = 512
_OPEN_RANGE = 1000
_STREAMS = 251
_LARGEST_EXACT = 2**40
_UNKNOWN: Samples = np.full(POINTS, np.nan)


def _quotient(a: Samples, b: Samples) -> Samples:
    return np.floor(a / np.where(b == 0, np.nan, b))


_OPERATORS: dict[str, Callable[[Samples, Samples], Samples]] = {
    "//": _quotient,
    "mod": lambda a, b: a - b * _quotient(a, b),
    "min": np.minimum,
    "max": np.maximum,
}


def values_of(polynomial: Polynomial) -> Samples:
    if (atom := polynomial.as_atom) is not None:
        return _samples(atom)
    total: Any = float(polynomial.offset)
    magnitude = abs(total)
    for monomial, coefficient in polynomial.terms.items():
        if monomial:
            term = math.prod(map(_samples, monomial), start=float(coefficient))
            total, magnitude = total + term, magnitude + abs(term)
    return np.where(magnitude < _LARGEST_EXACT, total, _UNKNOWN)


def _samples(atom: Expr) -> Samples:
    known: Samples | None = atom.known_samples
    if known is None:
        known = atom.known_samples = _evaluate(atom)
    return known


def _of(index: Expr) -> Samples:
    return values_of(Polynomial.of(index))


def _evaluate(atom: Expr) -> Samples:
    match atom:
        case Var(start=start, stop=stop):
            first = np.zeros(POINTS) if start is None else _of(start)
            count = _OPEN_RANGE if stop is None else _of(stop) - first
            fractions = _fractions(atom.serial % _STREAMS, is_loop=stop is not None)
            return np.where(count > 0, first + np.floor(fractions * count), np.nan)
        case Binary(op, left, right) if op in _OPERATORS:
            return _OPERATORS[op](_of(left), _of(right))
    return _UNKNOWN


@cache
def _fractions(stream: int, *, is_loop: bool) -> Samples:
    """How far into its range a variable is. Loops are often at an end, and sizes often small."""
    uniform = np.random.default_rng(stream).random(POINTS)
    return np.clip(3 * uniform - 0.75, 0, 1 - 1e-12) if is_loop else uniform**2
