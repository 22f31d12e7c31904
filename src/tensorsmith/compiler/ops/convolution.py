"""Convolution, over any number of spatial axes, in the order batch, channels, space."""

from __future__ import annotations

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.matrix_products import sum_of_products
from tensorsmith.compiler.ops.operator import operator, require, require_equal
from tensorsmith.compiler.ops.precision import converted
from tensorsmith.compiler.ops.validate import common_dtype, require_rank
from tensorsmith.compiler.ops.windows import Pads, Steps, Window


@operator
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Steps = 1,
    pads: Pads = 0,
    dilations: Steps = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate `x[n, c, ...]` with `weight[filters, c // groups, ...]`, and add `bias[filters]`.

    `pads` is one width, one for each spatial axis, or all the starts followed by all the ends.
    """
    common_dtype(x, weight, bias)
    require_rank(x, "the input", 3, float("inf"))
    require_rank(weight, "the weight", x.ndim)
    if not isinstance(groups, int) or groups < 1:
        raise ArgumentError(f"groups must be a positive integer, got {groups!r}")
    filters, depth = weight.shape[:2]
    require_equal(x.shape[1], depth * groups, "input channels")
    require(filters % groups == 0, "{} filters do not divide into {} groups", filters, groups)
    window = Window.over(x.shape[2:], weight.shape[2:], strides, pads, dilations)
    output = window.output()
    padded, taps, c = window.padded(x, output), window.taps(), reduce_axis(depth, "c")

    def element(n: Expr, f: Expr, *position: Expr) -> Expr:
        channel = c if groups == 1 else f // (filters // groups) * depth + c
        pixel = padded(n, channel, *window.source(position, taps))
        return sum_of_products(pixel, weight(f, c, *taps), [*taps, c])

    result = converted(compute((x.shape[0], filters, *output), element, "conv"), x.dtype)
    return result if bias is None else add_bias(result, bias)


@operator
def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """Add `bias[c]` to every element of channel `c`, which is axis 1."""
    require_rank(bias, "the bias", 1)
    require_equal(bias.shape[0], x.shape[1], "the length of the bias")
    return compute(x.shape, lambda n, c, *rest: x(n, c, *rest) + bias[c], "biased")
