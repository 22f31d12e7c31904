"""Resizing by interpolation, one axis after the other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import TypeAlias

import numpy as np

from tensorsmith.common.errors import ArgumentError, ShapeError
from tensorsmith.compiler.ir.build import (
    all_of,
    any_of,
    as_expr,
    as_index,
    call,
    cast,
    maximum,
    minimum,
    select,
)
from tensorsmith.compiler.ir.dtype import FLOAT32, FLOAT64, UINT8, DType, promote
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import ceil_divide, estimate, larger, normal, same_size, smaller
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.expect import require_choice
from tensorsmith.compiler.ops.filters import Filter
from tensorsmith.compiler.ops.interpolation import RADIUS, clamp, floor_index, kernel_weight
from tensorsmith.compiler.ops.operator import operator, require, require_equal
from tensorsmith.compiler.ops.validate import normal_axes, replaced, require_rank

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "floor_if_enlarging")
# With a whole scale, these pairs of coordinates and rounding just repeat each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("asymmetric", "floor_if_enlarging"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (coordinates, rounding)
        for coordinates in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
_LARGEST_DENOMINATOR = 1 << 12

# So many elements of the result for so many of the input. Unlike a float, it keeps 1 / 3 exact.
Ratio: TypeAlias = "tuple[Dim | float, Dim | float]"


@dataclass(frozen=True)
class Interpolation:
    """How to resize, in the terms of ONNX's Resize.

    `fill` is the value outside the input, which only a region of interest can reach.
    `like_pytorch` rounds as PyTorch does. Places are multiplied by the rounded reciprocal of the
    scale, which breaks the ties of "nearest" otherwise, and bytes are filtered in fixed point.
    """

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    fill: float = 0.0
    like_pytorch: bool = False

    def __post_init__(self) -> None:
        require_choice(self.mode, ("nearest", *RADIUS), "the mode")
        require_choice(self.coordinates, _COORDINATES, "the coordinate transformation")
        require_choice(self.rounding, _ROUNDINGS, "the rounding")


@dataclass(frozen=True, eq=False)
class _Axis:
    """One axis, going from `size` to `target`."""

    at: int
    size: Dim
    target: Dim
    ratio: Ratio
    region: tuple[Expr, Expr] | None
    how: Interpolation
    real: DType

    @property
    def scale(self) -> Expr:
        return cast(self.real, self.ratio[0]) / cast(self.real, self.ratio[1])

    @property
    def factor(self) -> int | None:
        """The scale, if it is known to be whole."""
        above, below = self.ratio
        if any(isinstance(part, float) and not part.is_integer() for part in self.ratio):
            return None
        if any(isinstance(part, Expr) and part.dtype.is_float for part in self.ratio):
            return None
        factor = estimate(self.target) // max(estimate(self.size), 1)
        exact = factor > 0 and same_size(self.target, factor * self.size)
        whole = [int(part) if isinstance(part, float) else part for part in (above, below)]
        return factor if exact and same_size(whole[0], factor * whole[1]) else None

    @property
    def repeats(self) -> int | None:
        """How often "nearest" takes each element, if it does just that."""
        if (
            not (factor := self.factor)
            or (self.how.coordinates, self.how.rounding) not in _REPEATING
        ):
            return None
        falls_short = self.how.like_pytorch and float(np.float32(1 / factor)) * factor < 1
        return None if falls_short and self.how.coordinates == "asymmetric" else factor

    def place(self, index: Expr) -> Expr:
        """Where in the input element `index` of the result lies."""
        i, size, target = (cast(self.real, value) for value in (index, self.size, self.target))

        def unscaled(value: Expr) -> Expr:
            if not self.how.like_pytorch:
                return value / self.scale
            above, below = (cast(FLOAT64, part) for part in self.ratio)
            return value * cast(self.real, below / above)

        centred, several = unscaled(i + 0.5) - 0.5, self.target > 1
        if self.region is not None:
            start, end = (cast(self.real, bound) for bound in self.region)
            spread = start * (size - 1) + i * (end - start) * (size - 1) / (target - 1)
            return select(several, spread, 0.5 * (start + end) * (size - 1))
        match self.how.coordinates:
            case "half_pixel" if self.how.like_pytorch and not self.how.antialias:
                return maximum(centred, 0) if self.how.mode == "linear" else centred
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return size / 2 * (1 - target / (self.scale * size)) + centred
            case "pytorch_half_pixel":
                return select(several, centred, 0)
            case "tf_half_pixel_for_nn":
                return unscaled(i + 0.5)
            case "asymmetric":
                return unscaled(i)
        return select(several, i * (size - 1) / (target - 1), 0)

    def rounded(self, place: Expr) -> Expr:
        place = cast(FLOAT32, place)
        down, up = call("floor", place), call("ceil", place)
        match self.how.rounding:
            case "round_prefer_floor":
                return select(place - down <= 0.5, down, up)
            case "round_prefer_ceil":
                return select(place - down < 0.5, down, up)
            case "floor_if_enlarging":
                return select(self.scale < 1, up, down)
        return down if self.how.rounding == "floor" else up

    @property
    def radius(self) -> Dim:
        """How many elements on either side can have a weight."""
        radius = RADIUS[self.how.mode]
        if not self.how.antialias:
            return radius
        above, below = self.ratio
        if all(as_expr(part).dtype.is_integer for part in self.ratio):
            return larger(ceil_divide(radius * as_index(below), larger(as_index(above), 1)), radius)
        # Rounding took less than a half off `size * scale` or added to it, which bounds the scale.
        return larger(ceil_divide(2 * radius * self.size, larger(2 * self.target - 1, 1)), radius)

    def weight(self, tap: Expr, index: Expr, floor: Expr) -> Expr:
        """Of one tap of element `index`. The taps start `radius - 1` below its `floor`."""
        step = tap + 1 - self.radius
        distance = cast(self.real, step) - (self.place(index) - cast(self.real, floor))
        if self.how.antialias:
            distance *= minimum(self.scale, 1)
        value = kernel_weight(self.how.mode, distance, self.how.cubic_coefficient)
        if not self.how.exclude_outside:
            return value
        source = as_index(floor) + step
        return select(all_of(source >= 0, source < self.size), value, 0)

    def filter(self) -> Filter:
        # A place is floored only once, since a fused multiply-add may move it across an integer.
        floors = compute((self.target,), lambda i: floor_index(self.place(i)), "floors")
        shape = 2 * self.radius, self.target
        weights = compute(shape, lambda tap, i: self.weight(tap, i, floors[i]), "weights")
        taps = Filter(self.at, floors, weights, is_wide=self.how.antialias)
        return taps.normalized() if self.how.antialias or self.how.exclude_outside else taps


def scaled_size(size: Dim, scale: float | Expr) -> Dim:
    """`size * scale` rounded down. The float32 that is closest to 7 / 10 counts as that."""
    if isinstance(scale, Expr):
        return floor_index(cast(FLOAT32, size) * cast(FLOAT32, scale))
    if not 0 < scale < math.inf:
        raise ArgumentError(f"a scale must be positive, got {scale}")
    ratio = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    if np.float32(float(ratio)) != np.float32(scale):
        ratio = Fraction(float(np.float32(scale)))
    return normal(size * ratio.numerator // ratio.denominator)


@operator
def resize(
    x: Tensor,
    sizes: Sequence[Dim],
    how: Interpolation,
    *,
    axes: Sequence[int] | None = None,
    scales: Sequence[float | Expr | Ratio | None] | None = None,
    region: Tensor | None = None,
    keep_aspect: str = "stretch",
) -> Tensor:
    """`x` with `sizes` along `axes`, which by default are the last ones.

    `scales` replace the ratios of the sizes when places are computed. `region` holds all starts,
    then all ends, as fractions of each axis. With `keep_aspect` "not_larger" or "not_smaller",
    all axes share the scale that just fits `sizes`, or just covers them.
    """
    require_choice(keep_aspect, ("stretch", "not_larger", "not_smaller"), "the aspect policy")
    places = normal_axes(range(-len(sizes), 0) if axes is None else axes, x.ndim)
    if len(places) != len(sizes):
        raise ShapeError(f"got {len(sizes)} sizes or scales for {len(places)} axes")
    given = [x.shape[at] for at in places]
    real = promote(x.dtype, FLOAT32)
    in_fixed_point = how.like_pytorch and how.mode != "nearest" and x.dtype is UINT8
    if in_fixed_point:
        real = FLOAT64
    elif how.mode == "nearest" and not how.like_pytorch:
        # Places in float32 break ties as other runtimes do.
        real = FLOAT32
    ratios: list[Ratio] = list(zip(sizes, given, strict=True))
    if keep_aspect != "stretch":
        sizes, scale = _common_scale(given, sizes, real, fit=keep_aspect == "not_larger")
        ratios = [(scale, 1)] * len(sizes)
    for n in range(len(sizes)):
        if scales is not None and (stated := scales[n]) is not None:
            ratios[n] = stated if isinstance(stated, tuple) else (stated, 1)
            require(ratios[n][0] > 0, "a scale must be positive")
        possible = all_of(sizes[n] >= 0, any_of(given[n] > 0, sizes[n] == 0))
        require(possible, "cannot resize {} elements to {}", given[n], sizes[n])
    regions = _regions(region if how.coordinates == "tf_crop_and_resize" else None, len(sizes))
    every = zip(places, given, sizes, ratios, regions, strict=True)
    changed = [_Axis(*fields, how, real) for fields in every]
    changed = [axis for axis in changed if axis.factor != 1 or axis.region is not None]
    if in_fixed_point:
        return _interpolated_bytes(x, changed)
    result = _nearest(x, changed) if how.mode == "nearest" else _interpolated(x, changed, real)
    return result if regions[:1] in ([], [None]) else _filled(result, changed, how.fill)


def _common_scale(
    given: Sequence[Dim], limits: Sequence[Dim], real: DType, *, fit: bool
) -> tuple[list[Dim], Expr]:
    """The sizes that the least or the greatest ratio of `limits` to `given` leads to, and it."""
    pairs = [(limit, larger(size, 1)) for limit, size in zip(limits, given, strict=True)]
    sizes = [
        reduce(smaller if fit else larger, [(2 * a * size + b) // (2 * b) for a, b in pairs])
        for size in given
    ]
    scales = (cast(real, a) / cast(real, b) for a, b in pairs)
    return list(map(normal, sizes)), reduce(minimum if fit else maximum, scales)


def _regions(region: Tensor | None, count: int) -> list[tuple[Expr, Expr] | None]:
    if region is None:
        return [None] * count
    require_rank(region, "the region of interest", 1)
    require_equal(region.shape[0], 2 * count, "the length of the region of interest")
    return [(region[at], region[count + at]) for at in range(count)]


def _nearest(x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    shape = x.shape
    tables: dict[_Axis, Tensor] = {}
    for axis in axes:
        shape = replaced(shape, axis.at, axis.target)
        if axis.repeats is None:
            tables[axis] = _nearest_table(axis)

    def element(*indices: Expr) -> Expr:
        source = list(indices)
        for axis in axes:
            if axis in tables:
                source[axis.at] = clamp(tables[axis][indices[axis.at]], axis.size)
            else:
                source[axis.at] = indices[axis.at] // (axis.repeats or 1)
        return x(*source)

    return compute(shape, element, "nearest")


def _nearest_table(axis: _Axis) -> Tensor:
    return compute((axis.target,), lambda i: floor_index(axis.rounded(axis.place(i))), "sources")


def _interpolated(x: Tensor, axes: Sequence[_Axis], real: DType) -> Tensor:
    # Along the last axis elements are gathered one by one, so it goes where there are fewest.
    growing = [axis for axis in axes if estimate(axis.target) >= estimate(axis.size)]
    shrinking = [axis for axis in axes if axis not in growing]
    result = x
    for axis in [*sorted(shrinking, key=lambda a: a.at), *sorted(growing, key=lambda a: -a.at)]:
        result = axis.filter().apply(result)

    def narrow(value: Expr) -> Expr:
        return cast(x.dtype, value if x.dtype.is_float else call("round", cast(real, value)))

    return elementwise("resized", narrow, result)


def _interpolated_bytes(x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    for axis in sorted(axes, key=lambda axis: -axis.at):
        x = axis.filter().apply_to_bytes(x)
    return x


def _filled(x: Tensor, axes: Sequence[_Axis], fill: float) -> Tensor:
    def element(*indices: Expr) -> Expr:
        inside = []
        for axis in axes:
            place = axis.place(indices[axis.at])
            inside += [place >= 0, place <= cast(axis.real, axis.size - 1)]
        return select(all_of(*inside), x(*indices), cast(x.dtype, as_expr(fill)))

    return compute(x.shape, element, "filled")
