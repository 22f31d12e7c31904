"""Judges a candidate against the library that it would replace: is it right, and is it faster?"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from tensorsmith.common.errors import ExecutionError
from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.measure.comparison import Arrays, compare, compare_rounded

# Relative to each element's scale. Another order of summation moves a result by far less.
KERNEL_TOLERANCE = 1e-4
MODEL_TOLERANCE = 1e-3
_HALF_TOLERANCE = 1e-2
_LEAST_GAIN = 0.005


def require_same(actual: Arrays, expected: Arrays, tolerance: float) -> None:
    for name, array in expected.items():
        dtype = as_dtype(array.dtype)
        if dtype.is_integer and dtype.bits == 8:
            verdict = compare_rounded(name, actual[name], array)
        else:
            allowed = _HALF_TOLERANCE if dtype.is_half else tolerance
            verdict = compare(name, actual[name], array, allowed)
        if not verdict.agrees:
            raise ExecutionError(f"its result {name!r} is wrong: {verdict.detail}")


def ratio(before: Sequence[float], after: Sequence[float]) -> float:
    """The times come in pairs that were taken side by side, so drift cancels out."""
    pairs = zip(before, after, strict=True)
    return statistics.median(max(new, 1e-9) / max(old, 1e-9) for old, new in pairs)


def is_faster(before: Sequence[float], after: Sequence[float]) -> bool:
    """A sign test: `after` wins more pairs than chance would, by two standard deviations."""
    wins = sum(new < old for old, new in zip(before, after, strict=True))
    is_clear = wins >= len(before) / 2 + math.sqrt(len(before))
    return is_clear and ratio(before, after) < 1 - _LEAST_GAIN
