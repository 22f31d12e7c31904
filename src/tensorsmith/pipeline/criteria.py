"""What it takes for results to pass, and the figures that a report gives of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorsmith.compiler.ir.dtype import as_dtype
from tensorsmith.measure import comparison
from tensorsmith.measure.comparison import Array, Arrays, Comparison, compare, overall_errors


@dataclass(frozen=True)
class Tolerance:
    """Each element must be within `atol + rtol * abs(expected)`, and integers must be equal.

    Without `atol`, it is 1e-3, and less for an output that is so small as to vanish in that.
    `err_rate` is the share of all batches' outputs that may miss that.
    """

    atol: float | None = None
    rtol: float = 1e-3
    err_rate: float = 0

    def compare(self, name: str, found: Array, expected: Array) -> Comparison:
        if not as_dtype(expected.dtype).is_float:
            return compare(name, found, expected, 0)
        atol = self.atol
        least = np.minimum(comparison.scales(expected) / 100, 1e-3) if atol is None else atol
        return compare(
            name, found, expected, 1, least + self.rtol * comparison.magnitudes(expected)
        )


@dataclass(frozen=True)
class ErrorLimit:
    """For a quantised model, where single elements may be far off: a limit on the whole."""

    max_error: float
    err_rate: float = 0

    def compare(self, name: str, found: Array, expected: Array) -> Comparison:
        error = overall_errors([{name: found}], [{name: expected}])[name]
        detail = f"its relative error is {error:.1%}"
        return Comparison(name, error <= self.max_error, error, detail)


Criterion: TypeAlias = Tolerance | ErrorLimit


def check(
    criterion: Criterion, found: Sequence[Arrays], expected: Sequence[Arrays]
) -> tuple[dict[str, Any], tuple[int, Comparison] | None]:
    """The report's entry, and the first fault with its batch if there are too many."""
    faults = [
        (at, result)
        for at, (ours, theirs) in enumerate(zip(found, expected, strict=True))
        for name, array in theirs.items()
        if not (result := criterion.compare(name, ours[name], array)).agrees
    ]
    compared = sum(map(len, expected))
    passed = criterion.err_rate < 0 or len(faults) <= criterion.err_rate * compared
    outputs = {}
    for name, error in overall_errors(found, expected).items():
        pairs = zip(found, expected, strict=True)
        largest = max(float(_distance(a[name], b[name]).max(initial=0)) for a, b in pairs)
        outputs[name] = {"max_abs_error": _finite(largest), "relative_error": _finite(error)}
    counts = {"compared": compared, "failed": len(faults)}
    entry = {"passed": passed, **asdict(criterion), **counts, "outputs": outputs}
    return entry, None if passed else faults[0]


def _distance(found: Array, expected: Array) -> Array:
    is_alike = found.shape == expected.shape
    return comparison.distance(found, expected) if is_alike else np.array(math.inf)


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None
