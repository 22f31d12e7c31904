"""Weighted sums of neighbours along one axis, with weights of its own for each result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from tensorsmith.compiler.ir.build import as_index, call, cast, maximum, minimum, select
from tensorsmith.compiler.ir.dtype import INT32, UINT8
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import estimate, product
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.sums import RUN_OF_PRODUCTS, Sums
from tensorsmith.compiler.ops import reductions
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.interpolation import clamp
from tensorsmith.compiler.ops.movement import reshape, transpose
from tensorsmith.compiler.ops.validate import replaced

_MOST_FRACTION_BITS = 22


@dataclass(frozen=True, eq=False)
class Filter:
    """Result `i` along axis `at` has `weights[tap, i]`. The first half of the taps end at element
    `floors[i]`, and those beyond an edge read that. A wide filter has any number of them."""

    at: int
    floors: Tensor
    weights: Tensor
    is_wide: bool

    def normalized(self) -> Filter:
        totals = reductions.sum(self.weights, 0)
        shares = elementwise("shares", lambda w, t: w / select(t == 0, 1, t), self.weights, totals)
        return replace(self, weights=shares)

    def apply(self, x: Tensor) -> Tensor:
        """The sums, in the type of the weights."""
        if not self.is_wide:
            return self._unrolled(x)
        if self.at == 0 or self.at < x.ndim - 1:
            return self._looped(x)
        # Vectors run across the axes that follow, so one must.
        swap = [*range(self.at - 1), self.at, self.at - 1]
        result: Tensor = transpose(replace(self, at=self.at - 1)._looped(transpose(x, swap)), swap)
        return result

    def apply_to_bytes(self, x: Tensor) -> Tensor:
        """The sums as bytes, from weights with as many binary places as fit an int16."""
        weights = self.weights if self.is_wide else self._merged(x.shape[self.at])
        top = reductions.max(weights)
        places = compute((), lambda: _fraction_bits(top()), "places")

        def whole(weight: Expr, bits: Expr) -> Expr:
            return cast(INT32, weight * (1 << bits) + select(weight < 0, -0.5, 0.5))

        def byte(total: Expr, bits: Expr) -> Expr:
            return cast(UINT8, minimum(maximum((total + (1 << bits - 1)) >> bits, 0), 255))

        totals = replace(self, weights=elementwise("whole", whole, weights, places)).apply(x)
        return elementwise("bytes", byte, totals, places)

    def _source(self, tap: Dim, index: Expr) -> Expr:
        return as_index(self.floors[index]) + 1 - self.weights.shape[0] // 2 + tap

    def _merged(self, size: Dim) -> Tensor:
        """The weights, with those beyond an edge added to the one on it."""
        taps = range(estimate(self.weights.shape[0]))

        def weight(tap: Expr, index: Expr) -> Expr:
            reads = (clamp(self._source(one, index), size) for one in taps)
            terms = (
                select(read == self._source(tap, index), self.weights[one, index], 0)
                for one, read in enumerate(reads)
            )
            return reduce(Expr.__add__, terms)

        return compute(self.weights.shape, weight, "merged")

    def _unrolled(self, x: Tensor) -> Tensor:
        taps, target = self.weights.shape

        def term(tap: int, indices: tuple[Expr, ...]) -> Expr:
            source = clamp(self._source(tap, indices[self.at]), x.shape[self.at])
            value = cast(self.weights.dtype, x(*replaced(indices, self.at, source)))
            return value * self.weights[tap, indices[self.at]]

        def element(*indices: Expr) -> Expr:
            return reduce(Expr.__add__, (term(tap, indices) for tap in range(estimate(taps))))

        return compute(replaced(x.shape, self.at, target), element, "interpolated")

    def _looped(self, x: Tensor) -> Tensor:
        (taps, target), size = self.weights.shape, x.shape[self.at]
        outer, inner = product(x.shape[: self.at]), product(x.shape[self.at + 1 :])
        rows = reshape(x, (outer, size, inner))
        b = Loops("antialiased")
        result = b.output((outer, target, inner), self.weights.dtype)
        with b.range(outer, kind="parallel") as row, b.range(target) as index:
            first = b.let(self._source(0, index), "first")
            sums = Sums(b, (inner,), self.weights.dtype, taps, RUN_OF_PRODUCTS)
            with b.range(taps) as tap:
                weight = b.let(self.weights[tap, index], "weight")
                with b.range(inner, kind="vectorized") as at:
                    value = cast(weight.dtype, rows[row, clamp(first + tap, size), at])
                    # The taps reach further than the kernel, and a NaN out there must not count.
                    sums.runs[at] += select(weight == 0, 0, value) * weight
                sums.end_step(tap)
            with b.range(inner, kind="vectorized") as at:
                result[row, index, at] = sums[at]
        return reshape(b.finish(), replaced(x.shape, self.at, target))  # type: ignore[no-any-return]


def _fraction_bits(top: Expr) -> Expr:
    return cast(
        INT32, minimum(call("ceil", call("log2", (2**15 - 0.5) / top)) - 1, _MOST_FRACTION_BITS)
    )
