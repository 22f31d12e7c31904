"""Winograd's 3x3 convolution F(m, 3), which needs (m + 2)^2 products for an m x m tile of outputs.

Data and filters are evaluated as polynomials at a few points, multiplied point by point, and
interpolated: `y = A^T [(G g G^T) * (B^T d B)] A`. The points come in pairs +p and -p, whose rows
share an even and an odd part. The outputs of a tile mix all its inputs, so a NaN or an infinity
spreads over the tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval
from numpy.typing import NDArray

from tensorsmith.ir.build import choose
from tensorsmith.ir.expr import Dim, Expr
from tensorsmith.ir.sizes import ceil_divide, product, ravel, unravel
from tensorsmith.lang.define import compute, reduce_axis
from tensorsmith.lang.reducers import sum_over
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.operator import operator
from tensorsmith.ops.packed import panel_element
from tensorsmith.ops.windows import Pads, Window

# The positive points for each tile size. With sqrt(2), F(4, 3) errs half as much as with 1 and 2.
_POSITIVE_POINTS = {2: (1.0,), 4: (math.sqrt(0.5), math.sqrt(2))}
TILE_SIZES = tuple(_POSITIVE_POINTS)


def _points(tile: int) -> list[float]:
    """The finite points. One more lies at infinity."""
    return [0.0, *(sign * p for p in _POSITIVE_POINTS[tile] for sign in (1, -1))]


def _vanishing_at_others(tile: int, point: float | None) -> list[float]:
    """The coefficients of the monic polynomial whose roots are all points but `point`."""
    return list(polyfromroots([p for p in _points(tile) if p != point]).round(12))


def filter_transform(tile: int) -> NDArray[np.float64]:
    """G for both axes at once, indexed by two points and two taps."""
    rows = [p ** np.arange(3) / polyval(p, _vanishing_at_others(tile, p)) for p in _points(tile)]
    matrix = np.array([*rows, [0, 0, 1]])
    return np.asarray(np.einsum("ar,bs->abrs", matrix, matrix))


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


def _interpolate(tile: int, m: Sequence[Expr]) -> list[Expr]:
    """`A^T m`."""
    pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
    halves = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
    return [
        _combine(
            [i == 0, i == tile - 1, *(p**i for p in _POSITIVE_POINTS[tile])],
            [m[0], m[-1], *halves[i % 2]],
        )
        for i in range(tile)
    ]


def _along_both_axes(
    name: str,
    transform: Callable[[Sequence[Expr]], list[Expr]],
    source: Callable[[Expr, int, Expr, Expr], Expr],
    shape: tuple[Dim, int, int, Dim],
) -> Tensor:
    """Transform the columns and then the rows of `source(tile, row, column, channel)`.

    `shape` is the number of tiles, the side of a tile before and after, and the channels.
    """
    tiles, before, after, channels = shape
    columns = compute(
        (tiles, after, before, channels),
        lambda t, a, j, c: choose(a, transform([source(t, i, j, c) for i in range(before)])),
        f"{name}.columns",
    )
    return compute(
        (tiles, after, after, channels),
        lambda t, a, b, c: choose(b, transform([columns[t, a, j, c] for j in range(before)])),
        name,
    )


@operator
def transform_filters(weight: Tensor, transform: Tensor) -> Tensor:
    """`G g G^T` in the order points, channels, filters, computed in the type of `transform`."""
    r, s = reduce_axis(3, "r"), reduce_axis(3, "s")
    exact = compute(
        (*transform.shape[:2], weight.shape[1], weight.shape[0]),
        lambda a, b, c, f: sum_over(transform[a, b, r, s] * weight[f, c, r, s], axis=[r, s]),
        "exact",
    )
    return compute(exact.shape, lambda *i: exact[i].astype(weight.dtype), "filters")


@operator
def winograd_conv(x: Tensor, panels: Tensor, filters: Dim, pads: Pads, tile: int) -> Tensor:
    """A 3x3 convolution of stride 1, given the panels of its transformed filters."""
    window = Window.over(x.shape[2:], (3, 3), 1, pads, 1)
    output = window.output()
    grid = (x.shape[0], *(ceil_divide(size, tile) for size in output))
    padded = window.padded(x, tuple(count * tile for count in grid[1:]))
    tiles, side, c = product(grid), tile + 2, reduce_axis(x.shape[1], "c")

    def patch(t: Expr, i: int, j: Expr, channel: Expr) -> Expr:
        n, row, column = unravel(t, grid)
        return padded[n, channel, row * tile + i, column * tile + j]

    data = _along_both_axes(
        "data", lambda d: _transform_data(tile, d), patch, (tiles, side, side, x.shape[1])
    )
    products = compute(
        (side, side, tiles, filters),
        lambda a, b, t, f: sum_over(
            data[t, a, b, c] * panel_element(panels, 0, a, b, c, f), axis=c
        ),
        "product",
    )
    blocks = _along_both_axes(
        "block",
        lambda m: _interpolate(tile, m),
        lambda t, i, j, f: products[i, j, t, f],
        (tiles, side, tile, filters),
    )
    return compute(
        (x.shape[0], filters, *output),
        lambda n, f, y, z: blocks[ravel((n, y // tile, z // tile), grid), y % tile, z % tile, f],
        "conv",
    )
