"""Products against packed weights, into which graph passes rewrite convolutions and matmuls.

Weights are stored in panels: a few output columns side by side, in the order in which a register
tile reads them. Rows are flattened, so that a tile may cross from one image row into the next.
"""

from __future__ import annotations

from tensorsmith.ir.build import cast, const, select
from tensorsmith.ir.expr import Dim, Expr
from tensorsmith.ir.simplify import simplify
from tensorsmith.ir.sizes import ceil_divide, normal, product, ravel, unravel
from tensorsmith.lang.define import compute, reduce_axis
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.operator import operator
from tensorsmith.ops.precision import converted
from tensorsmith.ops.products import sum_of_products
from tensorsmith.ops.windows import Pads, Steps, Window


@operator
def pack_panels(weight: Tensor, width: int, groups: int = 1, steps: int = 1) -> Tensor:
    """`weight[..., step, column]` as `[group, panel, ..., step, lane]`, filled up with zeros.

    With `steps`, each lane holds that many consecutive steps of its column.
    """
    *lead, depth, columns = weight.shape
    each = normal(columns // groups)

    def element(group: Expr, panel: Expr, *rest: Expr) -> Expr:
        *taps, step, lane = rest
        column = panel * width + lane // steps
        value = weight(*taps, step * steps + lane % steps, group * each + column)
        return select(simplify(column < each), value, const(0, weight.dtype))

    shape = (groups, ceil_divide(each, width), *lead, depth // steps, width * steps)
    return compute(shape, element, "panels")


def panel_element(panels: Tensor, group: Dim, *indices: Expr, steps: int = 1) -> Expr:
    """The element that was at `indices` before `pack_panels`, counting columns within `group`."""
    *taps, step, column = indices
    width = panels.shape[-1] // steps
    return panels(
        group, column // width, *taps, step // steps, column % width * steps + step % steps
    )


@operator
def packed_matmul(a: Tensor, panels: Tensor, columns: Dim) -> Tensor:
    """`a @ b`, given the panels of the matrix `b`."""
    *lead, depth = a.shape
    k = reduce_axis(depth)

    def element(row: Expr, f: Expr) -> Expr:
        weight = panel_element(panels, 0, k, f)
        return sum_of_products(a(*unravel(row, lead), k), weight, [k])

    flat = compute((product(lead), columns), element, "product")
    return compute(
        (*lead, columns), lambda *i: cast(a.dtype, flat[ravel(i[:-1], lead), i[-1]]), "matmul"
    )


@operator
def packed_conv(
    x: Tensor,
    panels: Tensor,
    filters: Dim,
    strides: Steps,
    pads: Pads,
    dilations: Steps,
) -> Tensor:
    """A convolution, given the panels of its weights in the order taps, channels, filters."""
    groups, _, *kernel, _, _ = panels.shape
    window = Window.over(x.shape[2:], tuple(kernel), strides, pads, dilations)
    output, depth = window.output(), panels.shape[-2]
    pixels, each = (x.shape[0], *output), normal(filters // groups)
    padded, taps, c = window.padded(x, output), window.taps(), reduce_axis(depth, "c")

    def element(group: Expr, pixel: Expr, f: Expr) -> Expr:
        n, *position = unravel(pixel, pixels)
        value = padded(n, group * depth + c, *window.source(position, taps))
        weight = panel_element(panels, group, *taps, c, f)
        return sum_of_products(value, weight, [*taps, c])

    flat = compute((groups, product(pixels), each), element, "product")

    def unflatten(n: Expr, f: Expr, *position: Expr) -> Expr:
        return cast(x.dtype, flat[f // each, ravel((n, *position), pixels), f % each])

    return compute((x.shape[0], filters, *output), unflatten, "conv")


@operator
def depthwise_conv(
    x: Tensor, weight: Tensor, strides: Steps, pads: Pads, dilations: Steps
) -> Tensor:
    """A convolution of each channel with a filter of its own, given `weight[*taps, 0, channel]`."""
    window = Window.over(x.shape[2:], weight.shape[:-2], strides, pads, dilations)
    output = window.output()
    padded, taps = window.padded(x, output), window.taps()

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        return sum_of_products(
            padded(n, c, *window.source(position, taps)), weight(*taps, 0, c), taps
        )

    return converted(compute((*x.shape[:2], *output), element, "depthwise"), x.dtype)
