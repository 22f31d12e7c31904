"""Operators that read an image at places which come from data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.ir.build import all_of, as_index, call, cast, maximum, minimum, select
from tensorsmith.compiler.ir.dtype import DType
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import normal, product, ravel, unravel
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.convolution import conv
from tensorsmith.compiler.ops.expect import require_choice, require_shape
from tensorsmith.compiler.ops.interpolation import RADIUS, clamp, floor_index, kernel_weight
from tensorsmith.compiler.ops.movement import reshape
from tensorsmith.compiler.ops.operator import operator, require
from tensorsmith.compiler.ops.precision import working_dtype
from tensorsmith.compiler.ops.validate import require_float, require_rank
from tensorsmith.compiler.ops.windows import Pads, Steps, Window

# An index along one axis, which stands for zero if it is out of range, and its weight.
_Tap = tuple[Expr, Expr]


def _taps(place: Expr, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [(floor_index(call("round", place)), cast(place.dtype, 1))]
    fraction, radius = place - call("floor", place), RADIUS[mode]
    return [
        (floor_index(place) + step, kernel_weight(mode, step - fraction))
        for step in range(1 - radius, 1 + radius)
    ]


def _tabulated(shape: Sequence[Dim], taps: Callable[..., list[_Tap]]) -> Callable[..., list[_Tap]]:
    """The function `taps`, computed once for each element of `shape` and not for each channel."""
    tables = compute(shape, lambda *i: list(itertools.chain(*taps(*i))), "taps")
    pairs = list(zip(tables[::2], tables[1::2], strict=True))
    return lambda *i: [(as_index(index[i]), weight[i]) for index, weight in pairs]


def _blend(x: Tensor, n: Expr, c: Expr, axes: Sequence[Sequence[_Tap]]) -> Expr:
    """The weighted sum of the elements of plane `x[n, c]` that the taps of all `axes` pick."""

    def along(chosen: tuple[Expr, ...]) -> Expr:
        if len(chosen) < len(axes):
            terms = (along((*chosen, index)) * weight for index, weight in axes[len(chosen)])
            return reduce(Expr.__add__, terms)
        inside = (all_of(i >= 0, i < size) for i, size in zip(chosen, x.shape[2:], strict=True))
        return select(all_of(*inside), cast(working_dtype(x.dtype), x(n, c, *chosen)), 0)

    return along(())


def _reflected(index: Expr, size: Dim, *, align_corners: bool) -> Expr:
    """`index`, mirrored at the centres of the outermost elements or else at their outer edges."""
    last = 2 * size - (2 if align_corners else 1)
    folded = index % maximum(last if align_corners else last + 1, 1)
    return minimum(folded, last - folded)


def _brought_inside(place: Expr, size: Expr, padding: str, *, align_corners: bool) -> Expr:
    """`place`, mirrored like `_reflected` or else moved to the border. NaN goes to the start."""
    if padding == "reflection":
        edge = 0.0 if align_corners else -0.5
        distance, period = abs(place - edge), 2 * (size - 1 - 2 * edge)
        folded = distance - call("floor", distance / period) * period
        place = minimum(folded, period - folded) + edge
    return select(place > 0, minimum(place, size - 1), 0)


@operator
def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """`x[n, c, ...]` at the places `grid[n, ..., axis]`, which go from -1 to 1, last axis first."""
    require_choice(mode, ("nearest", *RADIUS), "the mode")
    require_choice(padding, ("zeros", "border", "reflection"), "the padding")
    require_float(grid)
    require_rank(x, "the input", 3, math.inf)
    require_rank(grid, "the grid", x.ndim)
    rank, output = x.ndim - 2, grid.shape[1:-1]
    require_shape(grid, (x.shape[0], *output, rank), "the grid")

    def table(at: int) -> Callable[..., list[_Tap]]:
        size = x.shape[2 + at]

        def padded(index: Expr) -> Expr:
            if padding == "reflection":
                return _reflected(index, size, align_corners=align_corners)
            return clamp(index, size) if padding == "border" else index

        def taps(*indices: Expr) -> list[_Tap]:
            real = working_dtype(grid.dtype)
            unit, length = cast(real, grid(*indices, rank - 1 - at)) + 1, cast(real, size)
            place = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
            if padding != "zeros" and mode != "cubic":
                return _taps(
                    _brought_inside(place, length, padding, align_corners=align_corners), mode
                )
            return [(padded(index), weight) for index, weight in _taps(place, mode)]

        return _tabulated(grid.shape[:-1], taps)

    tables = [table(at) for at in range(rank)]

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        return cast(x.dtype, _blend(x, n, c, [taps(n, *position) for taps in tables]))

    return compute((*x.shape[:2], *output), element, "sampled")


@operator
def affine_grid(theta: Tensor, sizes: Sequence[Dim], align_corners: bool = False) -> Tensor:
    """A grid of spatial `sizes` for `grid_sample`, mapped by the matrices `theta[n]`."""
    require_float(theta)
    require_rank(theta, "theta", 3)
    rank, real = len(sizes), working_dtype(theta.dtype)
    require_shape(theta, (theta.shape[0], rank, rank + 1), "theta")

    def element(n: Expr, *rest: Expr) -> Expr:
        *position, row = rest
        total = cast(real, theta[n, row, rank])
        for at, (index, size) in enumerate(zip(position, sizes, strict=True)):
            total += theta[n, row, rank - 1 - at] * _centre(index, size, real, align_corners)
        return cast(theta.dtype, total)

    return compute((theta.shape[0], *sizes, rank), element, "grid")


def _centre(index: Expr, size: Dim, real: DType, align_corners: bool) -> Expr:
    span = maximum(size - 1, 1) if align_corners else size
    return cast(real, 2 * index + 1 - size) / cast(real, span)


def deform_conv(
    x: Any,
    weight: Any,
    offsets: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    groups: int = 1,
    offset_groups: int = 1,
    **geometry: Any,
) -> Any:
    """`conv` with each tap moved by `offsets[n, group * tap * axis, ...]` and scaled by
    `mask[n, group * tap, ...]`. Each of `offset_groups` covers an equal share of the channels."""
    require_rank(x, "the input", 3, math.inf)
    require_rank(weight, "the weight", x.ndim)
    columns = deformed_columns(x, offsets, mask, weight.shape[2:], offset_groups, **geometry)
    flat = (weight.shape[0], product(weight.shape[1:]), *[1] * (x.ndim - 2))
    return conv(columns, reshape(weight, flat), bias, groups=groups)


@operator
def deformed_columns(
    x: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    kernel: Sequence[Dim],
    groups: int,
    strides: Steps = 1,
    pads: Pads = 0,
    dilations: Steps = 1,
) -> Tensor:
    """What each tap of `deform_conv` reads, as `[n, channel * tap, ...]`."""
    require_float(x, offsets, mask)
    if groups < 1:
        raise ArgumentError(f"the number of offset groups must be positive, got {groups}")
    window = Window.over(x.shape[2:], tuple(kernel), strides, pads, dilations)
    (batch, channels), output, count = x.shape[:2], window.output(), product(kernel)
    require(channels % groups == 0, "{} channels do not divide into {} groups", channels, groups)
    require_shape(offsets, (batch, groups * count * len(kernel), *output), "the offsets")
    require_shape(mask, (batch, groups * count, *output), "the mask")

    def table(at: int) -> Callable[..., list[_Tap]]:
        def taps(n: Expr, row: Expr, *position: Expr) -> list[_Tap]:
            regular = window.source(position, unravel(row % count, kernel))[at] - window.before[at]
            moved = cast(working_dtype(x.dtype), offsets(n, row * len(kernel) + at, *position))
            return _taps(moved + regular, "linear")

        return _tabulated((batch, groups * count, *output), taps)

    tables = [table(at) for at in range(len(kernel))]

    def element(n: Expr, column: Expr, *position: Expr) -> Expr:
        c, tap = unravel(column, (channels, count))
        row = ravel((c // normal(channels // groups), tap), (groups, count))
        value = _blend(x, n, c, [taps(n, row, *position) for taps in tables])
        return cast(x.dtype, value if mask is None else value * mask(n, row, *position))

    return compute((batch, channels * count, *output), element, "columns")
