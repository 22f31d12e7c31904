"""What the processors' integer dot-product instructions compute, as expressions.

Operators sum these terms and schedules recognise them. One that saturates says so here, and so a
schedule changes no result: it is for the graph to use it only on weights that cannot saturate.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.ir.build import cast, maximum, minimum
from tensorsmith.ir.dtype import INT16, INT32, DType
from tensorsmith.ir.expr import Expr

# 255 times this is the most that fits in 16 bits.
LARGEST_REACH = 128


@dataclass(frozen=True)
class Dot:
    """Adds products of `left` activations and `right` weights to each 32-bit lane of a vector.

    It reads `vectors` vectors of weights, in which a lane has `run` consecutive steps. If it
    `saturates`, pairs of products are clamped to 16 bits, and those of all its vectors are added in
    16 bits. `speed` is about how many products it makes in the time of one float multiply-add.
    """

    left: DType
    right: DType
    run: int
    speed: float
    vectors: int = 1
    saturates: bool = False

    @property
    def steps(self) -> int:
        return self.run * self.vectors

    def term(self, activations: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        """What one lane gains from `steps` activations and as many weights."""
        terms = [cast(INT32, x) * cast(INT32, w) for x, w in zip(activations, weights, strict=True)]
        if self.saturates:
            low, high = INT16.limits
            sums = (a + b for a, b in zip(terms[::2], terms[1::2], strict=True))
            pairs = [cast(INT16, minimum(maximum(one, low), high)) for one in sums]
            terms = [cast(INT32, reduce(operator.add, pairs[half::2])) for half in (0, 1)]
        return reduce(operator.add, terms)

    def cost(self, depth: int) -> float:
        """The time of a sum of `depth` products, in float multiply-adds."""
        return -(-depth // self.steps) * self.steps / self.speed

    def reach(self, weights: NDArray[Any]) -> NDArray[Any]:
        """For each column of `weights[..., step, column]`, the largest total of the weights of one
        sign that meet in a 16-bit sum. It is 0 if there is no such sum."""
        *_, depth, columns = weights.shape
        if not self.saturates:
            return np.zeros(columns, weights.dtype)
        widths = [(0, 0)] * (weights.ndim - 2) + [(0, -depth % self.steps), (0, 0)]
        sums = np.pad(weights, widths).reshape(-1, self.vectors, 2, 2, columns)
        totals = (np.maximum(signed, 0).sum((1, 3)).max((0, 1)) for signed in (sums, -sums))
        largest: NDArray[Any] = np.maximum(*totals)
        return largest

    def is_exact_for(self, weights: NDArray[Any]) -> bool:
        """Whether it gives the true sums with `weights[..., step, column]`, whatever the input."""
        low, high = self.right.limits
        fits = low <= weights.min() and weights.max() <= high
        return bool(fits and self.reach(weights).max() <= LARGEST_REACH)


def cheapest_first(dots: Sequence[Dot], depth: int) -> list[Dot]:
    return sorted(dots, key=lambda dot: dot.cost(depth))
