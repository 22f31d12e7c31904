"""What it takes for results to pass, and the figures that a report gives of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorsmith.checking.compare import Array, Arrays, describe, distance
from tensorsmith.ir.dtype import as_dtype
from tensorsmith.ir.sizes import format_shape
from tensorsmith.quantize.accuracy import output_errors


@dataclass(frozen=True)
class Tolerance:
    """Each element must be within `atol + rtol * abs(expected)`, and integers must be equal.

    `err_rate` is the share of all batches' outputs that may miss that.
    """

    atol: float = 1e-3
    rtol: float = 1e-3
    err_rate: float = 0

    def fault(self, found: Array, expected: Array) -> str | None:
        if (found.dtype, found.shape) != (expected.dtype, expected.shape):
            return f"got {describe(found)}, expected {describe(expected)}"
        wrong = found != expected
        if as_dtype(expected.dtype).is_float:
            wide = found.astype(np.float64), expected.astype(np.float64)
            wrong = ~np.isclose(*wide, rtol=self.rtol, atol=self.atol, equal_nan=True)
        if not wrong.any():
            return None
        worst = np.unravel_index(
            np.where(wrong, _distance(found, expected), -1).argmax(), wrong.shape
        )
        return (
            f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements differ; "
            f"at {format_shape(worst)} got {found[worst]!s}, expected {expected[worst]!s}"
        )


@dataclass(frozen=True)
class ErrorLimit:
    """For a quantised model, where single elements may be far off: a limit on the whole."""

    max_error: float
    err_rate: float = 0

    def fault(self, found: Array, expected: Array) -> str | None:
        (error,) = _relative_errors([{"": found}], [{"": expected}]).values()
        return None if error <= self.max_error else f"its relative error is {error:.1%}"


Criterion: TypeAlias = Tolerance | ErrorLimit


@dataclass(frozen=True)
class Fault:
    batch: int
    output: str
    detail: str


def check(
    criterion: Criterion, found: Sequence[Arrays], expected: Sequence[Arrays]
) -> tuple[dict[str, Any], Fault | None]:
    """The report's entry, and the first fault if there are too many."""
    faults = [
        Fault(at, name, detail)
        for at, (ours, theirs) in enumerate(zip(found, expected, strict=True))
        for name, array in theirs.items()
        if (detail := criterion.fault(ours[name], array))
    ]
    compared = sum(map(len, expected))
    passed = criterion.err_rate < 0 or len(faults) <= criterion.err_rate * compared
    outputs = {}
    for name, error in _relative_errors(found, expected).items():
        pairs = zip(found, expected, strict=True)
        largest = max(float(_distance(a[name], b[name]).max(initial=0)) for a, b in pairs)
        outputs[name] = {"max_abs_error": _finite(largest), "relative_error": _finite(error)}
    counts = {"compared": compared, "failed": len(faults)}
    entry = {"passed": passed, **asdict(criterion), **counts, "outputs": outputs}
    return entry, None if passed else faults[0]


def _relative_errors(found: Sequence[Arrays], expected: Sequence[Arrays]) -> dict[str, float]:
    return output_errors(lambda results: results, found, expected)


def _distance(found: Array, expected: Array) -> Array:
    return distance(found, expected) if found.shape == expected.shape else np.array(math.inf)


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None
