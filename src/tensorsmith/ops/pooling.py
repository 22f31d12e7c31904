"""Pooling, over any number of spatial axes, in the order batch, channels, space."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorsmith.ir.build import cast, maximum, minimum
from tensorsmith.ir.expr import Expr
from tensorsmith.lang.define import compute
from tensorsmith.lang.reducers import CommReducer, max_over, sum_over
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.operator import operator
from tensorsmith.ops.validate import per_axis, require_float, require_rank
from tensorsmith.ops.windows import Pads, Steps, Window


def _window(
    x: Tensor, kernel: Steps, strides: Steps | None, pads: Pads, dilations: Steps
) -> Window:
    require_rank(x, "the input", 3, float("inf"))
    sizes = per_axis(kernel, x.ndim - 2, "the kernel")
    return Window.over(x.shape[2:], sizes, sizes if strides is None else strides, pads, dilations)


def _pool(x: Tensor, window: Window, reducer: CommReducer, *, ceil: bool) -> Tensor:
    output = window.output(ceil=ceil)
    padded, taps = window.padded(x, output, reducer.identity(x.dtype)), window.taps()
    return compute(
        (*x.shape[:2], *output),
        lambda n, c, *position: reducer(padded(n, c, *window.source(position, taps)), axis=taps),
        f"{reducer.name}_pool",
    )


@operator
def max_pool(
    x: Tensor,
    kernel: Steps,
    *,
    strides: Steps | None = None,
    pads: Pads = 0,
    dilations: Steps = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window. By default windows touch without overlapping."""
    return _pool(x, _window(x, kernel, strides, pads, dilations), max_over, ceil=ceil_mode)


@operator
def average_pool(
    x: Tensor,
    kernel: Steps,
    *,
    strides: Steps | None = None,
    pads: Pads = 0,
    dilations: Steps = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """The mean of each window. What `ceil_mode` lets overhang the padding is never counted."""
    require_float(x)
    window = _window(x, kernel, strides, pads, dilations)
    totals = _pool(x, window, sum_over, ceil=ceil_mode)

    def counted(position: Sequence[Expr], at: int) -> Expr:
        low = 0 if count_include_pad else window.before[at]
        high = window.before[at] + window.sizes[at] + (window.after[at] if count_include_pad else 0)
        start, step = position[at] * window.strides[at], window.dilations[at]
        first, stop = ((end - start + step - 1) // step for end in (low, high))
        return maximum(minimum(stop, window.kernel[at]) - maximum(first, 0), 0)

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        count = math.prod(counted(position, at) for at in range(len(position)))  # type: ignore[type-var]
        return totals(n, c, *position) / cast(x.dtype, count)

    return compute(totals.shape, element, "average_pool")
