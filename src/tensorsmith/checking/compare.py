"""How far one tensor is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsmith.ir.dtype import as_dtype
from tensorsmith.ir.sizes import format_shape

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest difference, relative to the largest expected magnitude."""

    name: str
    agrees: bool
    error: float
    detail: str


def compare(name: str, actual: Array, expected: Array, tolerance: float) -> Comparison:
    """Floats must agree within `tolerance`. NaN, infinities and integers must match exactly."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        detail = f"got {describe(actual)}, expected {describe(expected)}"
        return Comparison(name, False, math.inf, detail)
    gaps = distance(actual, expected)
    largest = float(gaps.max(initial=0))
    if largest == 0:
        return Comparison(name, True, 0.0, "identical")
    scale = float(np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0))
    error = largest / scale if scale else math.inf
    allowed = tolerance * scale if as_dtype(expected.dtype).is_float else 0
    if largest <= allowed:
        return Comparison(name, True, error, f"relative error {error:.1e}")
    worst = np.unravel_index(gaps.argmax(), gaps.shape)
    detail = (
        f"{np.count_nonzero(gaps > allowed):,} of {gaps.size:,} elements differ; "
        f"at {format_shape(worst)} got {actual[worst]!s}, expected {expected[worst]!s}"
    )
    return Comparison(name, False, error, detail)


def compare_rounded(name: str, actual: Array, expected: Array) -> Comparison:
    """A value next to a rounding boundary may fall either way, so a few may be one step apart."""
    exact = compare(name, actual, expected, 0)
    if exact.agrees or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return exact
    gaps = distance(actual, expected)
    if gaps.max() > 1 or np.count_nonzero(gaps) > 1 + gaps.size // 100:
        return exact
    return Comparison(name, True, exact.error, "a few elements are one step apart")


def describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def distance(actual: Array, expected: Array) -> Array:
    if not as_dtype(expected.dtype).is_float:
        # Neighbouring 64-bit integers can be the same float.
        gap = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
        return np.where(actual == expected, 0, np.maximum(gap, 1))
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(ours - theirs)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
