"""Products of quantised activations and packed integer weights, summed in int32.

Activations keep their zero point, which is also what padding stands for. The graph subtracts its
share from the sums afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorsmith.ir.build import cast, const, select
from tensorsmith.ir.dtype import INT32
from tensorsmith.ir.expr import Axis, Dim, Expr
from tensorsmith.ir.simplify import simplify
from tensorsmith.ir.sizes import normal, product, ravel, same_size, unravel
from tensorsmith.lang.define import compute, reduce_axis
from tensorsmith.lang.dots import Dot
from tensorsmith.lang.reducers import sum_over
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.operator import operator
from tensorsmith.ops.packed import depthwise_conv, panel_element
from tensorsmith.ops.precision import converted
from tensorsmith.ops.windows import Pads, Steps, Window


@operator
def integer_matmul(a: Tensor, panels: Tensor, columns: Dim, dot: Dot) -> Tensor:
    """`a @ b`, given the panels of the matrix `b` in runs of `dot.run` steps."""
    lead, (k, depth) = a.shape[:-1], _steps(panels, dot)
    deep = _deepened(a, a.ndim - 1, 1, depth)

    def element(row: Expr, f: Expr) -> Expr:
        return _sum(dot, lambda step: deep(*unravel(row, lead), step), panels, 0, [k], f)

    flat = compute((product(lead), columns), element, "product")
    return compute((*lead, columns), lambda *i: flat[ravel(i[:-1], lead), i[-1]], "matmul")


@operator
def integer_conv(
    x: Tensor,
    zero_point: Tensor,
    panels: Tensor,
    filters: Dim,
    dot: Dot,
    strides: Steps,
    pads: Pads,
    dilations: Steps,
) -> Tensor:
    """A convolution, given the panels of its weights in the order taps, channels, filters."""
    groups, _, *kernel, _, _ = panels.shape
    window = Window.over(x.shape[2:], tuple(kernel), strides, pads, dilations)
    output, taps, (k, depth) = window.output(), window.taps(), _steps(panels, dot)
    pixels, each = (x.shape[0], *output), normal(filters // groups)
    padded = window.padded(_deepened(x, 1, groups, depth), output, zero_point())

    def element(group: Expr, pixel: Expr, f: Expr) -> Expr:
        n, *position = unravel(pixel, pixels)
        place = window.source(position, taps)
        return _sum(
            dot, lambda c: padded(n, group * depth + c, *place), panels, group, [*taps, k], f
        )

    # A schedule can round up the columns of one group to whole panels, but not those of several.
    columns = each if groups == 1 else panels.shape[1] * panels.shape[-1] // dot.run
    flat = compute((groups, product(pixels), columns), element, "product")
    return compute(
        (x.shape[0], filters, *output),
        lambda n, f, *position: flat[f // each, ravel((n, *position), pixels), f % each],
        "conv",
    )


@operator
def integer_depthwise(
    x: Tensor, zero_point: Tensor, weight: Tensor, strides: Steps, pads: Pads, dilations: Steps
) -> Tensor:
    """A convolution of each channel with a filter of its own, given `weight[*taps, 0, channel]`."""
    window = Window.over(x.shape[2:], weight.shape[:-2], strides, pads, dilations)
    padded = window.padded(converted(x, INT32), window.output(), cast(INT32, zero_point()))
    sums: Tensor = depthwise_conv(padded, weight, strides, 0, dilations)
    return sums


def _steps(panels: Tensor, dot: Dot) -> tuple[Axis, Dim]:
    """An axis that counts uses of `dot`, and how many steps they take in all."""
    count = normal(panels.shape[-2] // dot.vectors)
    return reduce_axis(count, "k"), normal(count * dot.steps)


def _sum(
    dot: Dot,
    activation: Callable[[Expr], Expr],
    panels: Tensor,
    group: Dim,
    axes: Sequence[Axis],
    column: Expr,
) -> Expr:
    *taps, k = axes
    steps = [k * dot.steps + at for at in range(dot.steps)]
    weights = [panel_element(panels, group, *taps, at, column, steps=dot.run) for at in steps]
    return sum_over(dot.term([*map(activation, steps)], weights), axes)


def _deepened(x: Tensor, axis: int, groups: Dim, depth: Dim) -> Tensor:
    """`x` with `depth` elements in each of the groups along `axis`. The added ones meet zeros."""
    given = normal(x.shape[axis] // groups)
    if same_size(given, depth):
        return x

    def element(*indices: Expr) -> Expr:
        group, step = indices[axis] // depth, indices[axis] % depth
        value = x(*indices[:axis], group * given + step, *indices[axis + 1 :])
        return select(simplify(step < given), value, const(0, x.dtype))

    return compute((*x.shape[:axis], groups * depth, *x.shape[axis + 1 :]), element, "deepened")
