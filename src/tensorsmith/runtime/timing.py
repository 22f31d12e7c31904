"""Measures a function. The loop and the clock are in the library, so Python adds nothing.

The RPC server uses this where there is only the standard library.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real

from tensorsmith.common.errors import ArgumentError


@dataclass(frozen=True)
class Timings:
    """Seconds per call: one result for each repeat."""

    results: tuple[float, ...]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.results)

    @property
    def median(self) -> float:
        return statistics.median(self.results)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.results)

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    def __str__(self) -> str:
        names = ("mean", "median", "min", "max", "std")
        return ", ".join(f"{name} {1e3 * getattr(self, name):.4g} ms" for name in names)


@dataclass(frozen=True)
class Plan:
    number: int
    repeat: int
    min_repeat_ms: float

    def __post_init__(self) -> None:
        for name, count in ("number", self.number), ("repeat", self.repeat):
            if not isinstance(count, Integral) or not 0 < int(count) < 2**62:
                raise ArgumentError(f"{name} must be a positive integer, got {count!r}")
        least = self.min_repeat_ms
        if not isinstance(least, Real) or not 0 <= float(least) < math.inf:
            raise ArgumentError(f"min_repeat_ms must be zero or more, got {least!r}")

    def measure(self, seconds_for: Callable[[int], float]) -> Timings:
        """A run that ends before `min_repeat_ms` is discarded, and made again with more calls."""
        number, least = int(self.number), self.min_repeat_ms / 1e3
        results: list[float] = []
        while len(results) < self.repeat:
            seconds = seconds_for(number)
            if seconds >= least:
                results.append(seconds / number)
            else:
                number = math.ceil(number * min(1.2 * least / max(seconds, 1e-9), 1000))
        return Timings(tuple(results))
