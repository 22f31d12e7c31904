"""Products against packed weights, into which graph passes rewrite convolutions and matmuls.

Weights are stored in panels: a few output columns side by side, in the order in which a register
tile reads them. Rows are flattened, so that a tile may cross from one image row into the next.
"""

from __future__ import annotations

from tensorsmith.ir.build import const, select
from tensorsmith.ir.expr import Dim, Expr
from tensorsmith.ir.simplify import simplify
from tensorsmith.ir.sizes import ceil_divide, product, ravel, unravel
from tensorsmith.lang.define import compute, reduce_axis
from tensorsmith.lang.reducers import sum_over
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.operator import operator
from tensorsmith.ops.windows import Pads, Steps, Window


@operator
def pack_panels(weight: Tensor, width: int) -> Tensor:
    """`weight[..., column]` as `[column // width, ..., column % width]`, filled up with zeros."""
    *lead, columns = weight.shape

    def element(panel: Expr, *rest: Expr) -> Expr:
        column = panel * width + rest[-1]
        return select(
            simplify(column < columns), weight(*rest[:-1], column), const(0, weight.dtype)
        )

    return compute((ceil_divide(columns, width), *lead, width), element, "panels")


def panel_element(panels: Tensor, *indices: Expr) -> Expr:
    """The element that was at `indices` before `pack_panels`."""
    width = panels.shape[-1]
    return panels(indices[-1] // width, *indices[:-1], indices[-1] % width)


@operator
def packed_matmul(a: Tensor, panels: Tensor, columns: Dim) -> Tensor:
    """`a @ b`, given the panels of the matrix `b`."""
    *lead, depth = a.shape
    k = reduce_axis(depth)
    flat = compute(
        (product(lead), columns),
        lambda row, f: sum_over(a(*unravel(row, lead), k) * panel_element(panels, k, f), axis=k),
        "product",
    )
    return compute((*lead, columns), lambda *i: flat[ravel(i[:-1], lead), i[-1]], "matmul")


@operator
def packed_conv(
    x: Tensor, panels: Tensor, filters: Dim, strides: Steps, pads: Pads, dilations: Steps
) -> Tensor:
    """A convolution, given the panels of its weights in the order taps, channels, filters."""
    window = Window.over(x.shape[2:], panels.shape[1:-2], strides, pads, dilations)
    output = window.output()
    pixels = (x.shape[0], *output)
    padded, taps, c = window.padded(x, output), window.taps(), reduce_axis(x.shape[1], "c")

    def element(pixel: Expr, f: Expr) -> Expr:
        n, *position = unravel(pixel, pixels)
        term = padded(n, c, *window.source(position, taps)) * panel_element(panels, *taps, c, f)
        return sum_over(term, axis=[*taps, c])

    flat = compute((product(pixels), filters), element, "product")
    shape = (x.shape[0], filters, *output)
    return compute(shape, lambda n, f, *position: flat[ravel((n, *position), pixels), f], "conv")
