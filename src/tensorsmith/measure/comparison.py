"""How far results are from what they should be: element by element, and as a whole."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from ml_dtypes import finfo
from numpy.typing import NDArray

from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.runtime.abi import NARROW_DTYPES

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]

# A magnitude this many times the median is an outlier.
_OUTLIER = 10
# Masks and "no data" values lie this far above the other magnitudes, and above 1.
_APART = 100
# A probability's tail, or what is left of a difference, is only as exact as the values near 1.
_TAIL = 2.0**-8


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest difference, with each relative to its element's scale."""

    name: str
    agrees: bool
    error: float
    detail: str


def compare(
    name: str, actual: Array, expected: Array, tolerance: float, scale: Array | None = None
) -> Comparison:
    """Floats must agree within `tolerance` times their `scale`, by default `scales`. NaN,
    infinities and integers must match exactly."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        detail = f"got {describe(actual)}, expected {describe(expected)}"
        return Comparison(name, False, math.inf, detail)
    if expected.dtype.name in NARROW_DTYPES:
        return compare(name, actual.astype(np.float32), expected.astype(np.float32), 0)
    errors = gaps = distance(actual, expected)
    if gaps.any():
        with np.errstate(all="ignore"):
            errors = np.where(gaps == 0, 0, gaps / (scales(expected) if scale is None else scale))
    error = float(errors.max(initial=0))
    allowed = tolerance if as_dtype(expected.dtype).is_float else 0
    if error <= allowed:
        return Comparison(
            name, True, error, f"relative error {error:.1e}" if error else "identical"
        )
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    detail = (
        f"{np.count_nonzero(errors > allowed):,} of {errors.size:,} elements differ; "
        f"at {worst} got {actual[worst]!s}, expected {expected[worst]!s}"
    )
    return Comparison(name, False, error, detail)


def scales(expected: Array) -> Array:
    """What each element's error is measured by: its own magnitude or, since a sum near zero errs
    as much as its neighbours, the largest of theirs that is no outlier."""
    own = magnitudes(expected)
    sizes = np.unique(own[own > 0])
    if not sizes.size:
        return own
    # Masks can be the majority, so magnitudes that lie far apart are not neighbours.
    starts = _after_gaps(sizes)
    usual = np.array([_usual(group) for group in np.split(sizes, starts)])
    least = _TAIL * sizes[sizes <= _OUTLIER].max(initial=0).clip(max=1)
    if as_dtype(expected.dtype).is_float:
        least = max(least, float(finfo(expected.dtype).tiny))  # type: ignore[no-untyped-call]
    theirs = usual[np.searchsorted(sizes[starts], own, "right")]
    return np.asarray(np.maximum(np.maximum(own, least), theirs))


def magnitudes(array: Array) -> Array:
    """0 for what is not finite."""
    return np.nan_to_num(np.abs(array.astype(np.float64)), posinf=0)


def _after_gaps(sizes: Array) -> Array:
    """The places in sorted `sizes` that lie far above the one before."""
    return 1 + np.flatnonzero(sizes[1:] / _APART > np.maximum(sizes[:-1], 1))


def _usual(sizes: Array) -> float:
    median = sizes[(len(sizes) - 1) // 2]
    return float(sizes[sizes / _OUTLIER <= median][-1])


def compare_rounded(name: str, actual: Array, expected: Array) -> Comparison:
    """A value next to a rounding boundary may fall either way, so a few may be one step apart."""
    exact = compare(name, actual, expected, 0)
    if exact.agrees or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return exact
    if expected.dtype.name in NARROW_DTYPES:
        values = np.unique(np.arange(256, dtype=np.uint8).view(expected.dtype).astype(np.float32))
        actual, expected = (values.searchsorted(x.astype(np.float32)) for x in (actual, expected))
    gaps = distance(actual, expected)
    if gaps.max() > 1 or np.count_nonzero(gaps) > 1 + gaps.size // 100:
        return exact
    return Comparison(name, True, exact.error, "a few elements are one step apart")


def overall_errors(found: Iterable[Arrays], expected: Sequence[Arrays]) -> dict[str, float]:
    """Over all batches: for floats, the root mean square of the error over that of the values, and
    for other types, the share of the elements that differ.

    Values that lie far above the rest would drown their error, so the two are measured apart.
    """
    sums = {name: np.zeros((2, 2)) for name in expected[0]}
    for ours, theirs in zip(found, expected, strict=True):
        for name, array in ours.items():
            sums[name] += _errors_and_sizes(array, theirs[name])
    errors = {}
    for name, parts in sums.items():
        share = float(max(error / size if size else error > 0 for error, size in parts))
        errors[name] = math.sqrt(share) if as_dtype(expected[0][name].dtype).is_float else share
    return errors


def _errors_and_sizes(actual: Array, expected: Array) -> list[tuple[float, float]]:
    """For ordinary values, and for those far above. An output that changed its shape, or what in
    it is finite, counts as wholly wrong."""
    is_alike = actual.shape == expected.shape
    if not as_dtype(expected.dtype).is_float:
        wrong = int(np.count_nonzero(actual != expected)) if is_alike else expected.size
        return [(wrong, expected.size), (0, 0)]
    counted = np.isfinite(expected)
    own = magnitudes(expected[counted])
    if not is_alike or (np.isfinite(actual) != counted).any():
        return [(size := float(own @ own) or 1, size), (0, 0)]
    gaps, sizes = distance(actual[counted], expected[counted]), np.sort(own[own > 0])
    far = own >= sizes[_after_gaps(sizes)].min(initial=np.inf)
    return [((gaps[part] ** 2).sum(), (own[part] ** 2).sum()) for part in (~far, far)]


def is_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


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
