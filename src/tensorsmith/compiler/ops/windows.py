"""The geometry that convolutions and pools share: a window that slides over padded axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.ir.build import all_of, as_condition
from tensorsmith.compiler.ir.expr import Axis, Dim, Expr
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.sizes import Shape, ceil_divide, larger, normal, smaller
from tensorsmith.compiler.lang.define import reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.movement import pad
from tensorsmith.compiler.ops.operator import require
from tensorsmith.compiler.ops.validate import per_axis

Steps: TypeAlias = int | Sequence[int]
# One width for all sides, one for each axis, or all the starts followed by all the ends.
Pads: TypeAlias = "int | Sequence[Dim]"

_TOO_LARGE = "a window of {} does not fit the padded size {}"


@dataclass(frozen=True, eq=False)
class Window:
    """Each field has an entry per spatial axis, which are the axes after batch and channels."""

    sizes: Shape
    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @staticmethod
    def over(sizes: Shape, kernel: Shape, strides: Steps, pads: Pads, dilations: Steps) -> Window:
        rank = len(sizes)
        widths = tuple(map(normal, pads)) if isinstance(pads, Sequence) else (normal(pads),) * rank
        if len(widths) not in (rank, 2 * rank) or any(isinstance(w, int) and w < 0 for w in widths):
            raise ArgumentError(f"pads must be {rank} or {2 * rank} integers from 0 up, got {pads}")
        steps = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
        return Window(sizes, kernel, *steps, widths[:rank], widths[-rank:])

    @property
    def reach(self) -> list[Dim]:
        """How far the window extends."""
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def output(self) -> Shape:
        """The number of positions at which the window lies inside the padded input."""
        counts = []
        for at, (reach, stride) in enumerate(zip(self.reach, self.strides, strict=True)):
            padded = normal(self.before[at] + self.sizes[at] + self.after[at])
            require(padded >= reach, _TOO_LARGE, reach, padded)
            counts.append(larger((padded - reach) // stride + 1, 0))
        return tuple(counts)

    def pooled(self, *, ceil: bool) -> Shape:
        """The number of positions of a pool. The first may overhang the padding, as published
        models expect, and with `ceil` so may the last, unless it would start beyond the input."""
        counts = []
        for at, (reach, stride) in enumerate(zip(self.reach, self.strides, strict=True)):
            size, start = self.sizes[at], self.before[at] + self.sizes[at]
            require(size > 0, _TOO_LARGE, reach, size)
            room = start + self.after[at] - reach
            count = normal(room // stride + 1)
            if ceil:
                count = smaller(ceil_divide(room, stride) + 1, ceil_divide(start, stride))
            # Where it can, the size takes the form of a convolution's, so that the two prove equal.
            always = Simplifier().assuming(as_condition(size > 0)).proves(count > 0)
            counts.append(larger(count, 0 if always else 1))
        return tuple(counts)

    def spread(self) -> Shape:
        """How far the windows reach if there is one for each element of the input."""
        axes = zip(self.sizes, self.strides, self.reach, strict=True)
        return tuple(normal((size - 1) * stride + reach) for size, stride, reach in axes)

    def cropped_spread(self) -> Shape:
        """`spread` without the padding."""
        axes = zip(self.spread(), self.before, self.after, strict=True)
        return tuple(normal(size - before - after) for size, before, after in axes)

    def padded(self, x: Tensor, output: Shape, value: Expr | float = 0) -> Tensor:
        """`x`, padded as far as the windows at `output` positions reach."""
        widths: list[tuple[Dim, Dim]] = [(0, 0), (0, 0)]
        for at, reach in enumerate(self.reach):
            needed = (output[at] - 1) * self.strides[at] + reach
            widths.append((self.before[at], larger(needed - self.before[at] - self.sizes[at], 0)))
        result: Tensor = pad(x, widths, value)
        return result

    def taps(self) -> list[Axis]:
        return [reduce_axis(size, f"tap{at}") for at, size in enumerate(self.kernel)]

    def source(self, position: Sequence[Expr], taps: Sequence[Expr]) -> list[Expr]:
        """The place in the padded input of one tap of the window at `position`."""
        steps = zip(position, self.strides, taps, self.dilations, strict=True)
        return [index * stride + tap * dilation for index, stride, tap, dilation in steps]

    def unpadded(self, position: Sequence[Expr], taps: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        """The same place in the input itself, and whether it lies inside."""
        padded = self.source(position, taps)
        place = [index - before for index, before in zip(padded, self.before, strict=True)]
        inside = (all_of(i >= 0, i < size) for i, size in zip(place, self.sizes, strict=True))
        return place, all_of(*inside)
