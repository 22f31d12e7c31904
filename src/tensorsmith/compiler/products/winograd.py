"""Winograd's 3x3 convolution F(m, 3), which needs (m + 2)^2 products for an m x m tile of outputs.

Data and filters are evaluated as polynomials at a few points, multiplied point by point, and
interpolated: `y = A^T [(G g G^T) * (B^T d B)] A`. The points come in pairs +p and -p, whose rows
share an even and an odd part.

The transformed filters are up to four times as large, so only some are stored. The rest are made in
each call.

The transforms mix a tile's inputs and cancel them again, which fails for a NaN, an infinity or a
huge value. A tile with one is convolved directly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add

from numpy.polynomial.polynomial import polyfromroots, polyval

from tensorsmith.compiler.ir.build import cast, choose, minimum, select
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import (
    Shape,
    ceil_divide,
    product,
    ravel,
    same_size,
    unravel,
)
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import min_over, sum_over
from tensorsmith.compiler.ops.movement import transpose
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.reductions import sum_of_squares
from tensorsmith.compiler.ops.windows import Pads, Window
from tensorsmith.compiler.products.panels import Packing
from tensorsmith.compiler.products.plans import Winograd
from tensorsmith.compiler.products.weight_formats import plain

# The positive points for each tile size. With sqrt(2), F(4, 3) errs half as much as with 1 and 2.
_POSITIVE_POINTS = {2: (1.0,), 4: (math.sqrt(0.5), math.sqrt(2))}
TILE_SIZES = tuple(_POSITIVE_POINTS)
# While a tile's sum of squares is within this many times a window's, the rounding errors of the
# one stay below 1e-3 of the other's results.
_MOST_CONTRAST = 2.0**14
_POINTS_FIRST = (0, 2, 3, 1, 4)
_Reader = Callable[..., Expr]


def _points(tile: int) -> list[float]:
    """The finite points. One more lies at infinity."""
    return [0.0, *(sign * p for p in _POSITIVE_POINTS[tile] for sign in (1, -1))]


def _vanishing_at_others(tile: int, point: float | None) -> list[float]:
    """The coefficients of the monic polynomial whose roots are all points but `point`."""
    return list(polyfromroots([p for p in _points(tile) if p != point]).round(12))


def _combine(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    """The linear combination. Terms of weight 1 go first, so that the others become FMAs."""
    terms = [(float(c), v) for c, v in zip(coefficients, values, strict=False) if c]
    (scale, first), *others = sorted(terms, key=lambda term: term[0] != 1)

    def accumulate(total: Expr, term: tuple[float, Expr]) -> Expr:
        return total - term[1] if term[0] == -1 else total + term[1] * term[0]

    return reduce(accumulate, others, first * scale)


def _transform_data(tile: int, d: Sequence[Expr]) -> list[Expr]:
    """`B^T d`."""
    rows = [_combine(_vanishing_at_others(tile, 0.0), d)]
    for p in _POSITIVE_POINTS[tile]:
        weights = _vanishing_at_others(tile, p)
        even = _combine(weights[::2], d[::2])
        odd = _combine([round(w / p, 10) for w in weights[1::2]], d[1::2])
        rows += [_combine([1, sign * p], [even, odd]) for sign in (1, -1)]
    return [*rows, _combine(_vanishing_at_others(tile, None), d)]


def _evaluate(tile: int, g: Sequence[Expr]) -> list[Expr]:
    """`G g`, without the divisor of each row."""
    evens = {p: _combine([1, round(p * p, 12)], g[::2]) for p in _POSITIVE_POINTS[tile]}
    pairs = (_combine([1, sign * p], [even, g[1]]) for p, even in evens.items() for sign in (1, -1))
    return [g[0], *pairs, g[2]]


def _interpolate(tile: int, m: Sequence[Expr]) -> list[Expr]:
    """`A^T m`, with those divisors, which cost nothing here."""

    def weight(p: float, power: int) -> float:
        return round(float(p**power / polyval(p, _vanishing_at_others(tile, p))), 12)

    pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
    halves = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
    return [
        _combine(
            [weight(0, i), i == tile - 1, *(weight(p, i) for p in _POSITIVE_POINTS[tile])],
            [m[0], m[-1], *halves[i % 2]],
        )
        for i in range(tile)
    ]


def _along_both_axes(
    name: str,
    transform: Callable[[Sequence[Expr]], list[Expr]],
    source: _Reader,
    shape: tuple[Shape, int, int, Dim],
) -> tuple[Tensor, Tensor]:
    """Transform the columns and then the rows of `source(*tile, row, column, channel)`.

    `shape` is that of the tiles, the side of one before and after, and the channels.
    """
    tiles, before, after, channels = shape

    def first(*indices: Expr) -> Expr:
        *t, a, j, c = indices
        return choose(a, transform([source(*t, i, j, c) for i in range(before)]))

    def second(*indices: Expr) -> Expr:
        *t, a, b, c = indices
        return choose(b, transform([columns(*t, a, j, c) for j in range(before)]))

    columns = compute((*tiles, after, before, channels), first, f"{name}.columns")
    return columns, compute((*tiles, after, after, channels), second, name)


def _filter_steps(panels: Sequence[Tensor], packing: Packing, tile: int) -> tuple[Tensor, Tensor]:
    _, count, *_, width = panels[0].shape

    def tap(panel: Expr, step: Expr, r: Dim, s: Dim, lane: Expr) -> Expr:
        return cast(FLOAT32, packing.column(panels, 0, (r, s), panel * width + lane)(step))

    shape = (count, packing.depth), 3, tile + 2, width
    return _along_both_axes("filters", partial(_evaluate, tile), tap, shape)


@operator
def transform_filters(panels: Sequence[Tensor], packing: Packing, tile: int) -> Tensor:
    """`G g G^T` as `[panel, point, point, step, lane]`."""
    result: Tensor = transpose(_filter_steps(panels, packing, tile)[1], _POINTS_FIRST)
    return result


@operator
def winograd_conv(
    x: Tensor,
    panels: Sequence[Tensor],
    packing: Packing,
    pads: Pads,
    tile: int,
    transformed: Tensor | None = None,
) -> Tensor:
    """A 3x3 convolution of stride 1, given the panels that `packed_conv` would take, and
    perhaps what `transform_filters` makes of them."""
    window = Window.over(x.shape[2:], (3, 3), 1, pads, 1)
    output, filters = window.output(), packing.columns
    grid = (x.shape[0], *(ceil_divide(size, tile) for size in output))
    padded = window.padded(x, tuple(count * tile for count in grid[1:]))
    tiles, side, c = product(grid), tile + 2, reduce_axis(x.shape[1], "c")

    def patch(t: Expr, i: Dim, j: Expr, channel: Expr) -> Expr:
        n, row, column = unravel(t, grid)
        return padded[n, channel, row * tile + i, column * tile + j]

    def multiply(a: Expr, b: Expr, t: Expr, f: Expr) -> Expr:
        panel, lane = f // width, f % width
        return sum_over(data[t, a, b, c] * weights[panel, a, b, c, lane], c)

    width, depth = panels[0].shape[-1], packing.depth
    if transformed is None:
        made = _filter_steps(panels, packing, tile)
        weights: Tensor = transpose(made[1], _POINTS_FIRST)
    else:
        made, weights = None, transformed
    half_data, data = _along_both_axes(
        "data", partial(_transform_data, tile), patch, ((tiles,), side, side, depth)
    )
    products = compute((side, side, tiles, filters), multiply, "product")
    half_blocks, blocks = _along_both_axes(
        "block",
        partial(_interpolate, tile),
        lambda t, i, j, f: products[i, j, t, f],
        ((tiles,), side, tile, filters),
    )
    whole, least = gauges = _gauges(padded, grid, output, tile)
    r, s, step = reduce_axis(3, "r"), reduce_axis(3, "s"), reduce_axis(depth, "c")

    def plainly(t: Expr, i: Expr, j: Expr, f: Expr) -> Expr:
        weight = cast(x.dtype, packing.column(panels, 0, (r, s), f)(step))
        return sum_over(patch(t, i + r, j + s, step) * weight, [r, s, step])

    direct = compute(blocks.shape, plainly, "direct")

    def element(n: Expr, f: Expr, y: Expr, z: Expr) -> Expr:
        t, *place = ravel((n, y // tile, z // tile), grid), y % tile, z % tile, f
        return select(whole[t] < least[t] * _MOST_CONTRAST, blocks(t, *place), direct(t, *place))

    result = compute((x.shape[0], filters, *output), element, "conv")
    replace(packing, format=plain(x.dtype)).planned(products, 3)
    plan = Winograd(half_data, data, made, tuple(panels), products, half_blocks, direct, gauges)
    return result if same_size(filters, 1) else plan.of(result)


def _gauges(padded: Tensor, grid: Shape, output: Shape, tile: int) -> tuple[Tensor, Tensor]:
    """Each tile's sum of squares, and the least of its windows', where one of zeros counts as 1."""
    energy: Tensor = sum_of_squares(padded, axis=1)

    def weakest(t: Expr) -> Expr:
        (n, *place), inside = unravel(t, grid), [reduce_axis(tile, name) for name in "ij"]
        # The last window stands in for those that lie beyond the result.
        y, z = (
            minimum(at * tile + i, size - 1)
            for at, i, size in zip(place, inside, output, strict=True)
        )
        window = reduce(add, (energy[n, y + r, z + s] for r in range(3) for s in range(3)))
        return min_over(select(window == 0, 1, window), axis=inside)

    def whole(t: Expr) -> Expr:
        (n, row, column), (i, j) = unravel(t, grid), (reduce_axis(tile + 2, name) for name in "ij")
        return sum_over(energy[n, row * tile + i, column * tile + j], axis=[i, j])

    return compute(product(grid), whole, "whole"), compute(product(grid), weakest, "least")
