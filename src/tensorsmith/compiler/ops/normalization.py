"""Softmax and the normalisations: stages that reduce some axes, then one that rescales."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorsmith.common.errors import ArgumentError, ShapeError
from tensorsmith.compiler.ir.build import all_of, any_of, call, cast, select
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import normal
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import CommReducer, max_over, sum_over
from tensorsmith.compiler.ops import reductions
from tensorsmith.compiler.ops.broadcasting import broadcast_indices, elementwise
from tensorsmith.compiler.ops.operator import operator, require, require_equal
from tensorsmith.compiler.ops.precision import widened, working_dtype
from tensorsmith.compiler.ops.reductions import Axes, count_over, reduce_over, sum_of
from tensorsmith.compiler.ops.validate import normal_axis, require_float, require_rank

# Passing over a NaN takes one instruction, and keeping it three. It reaches the sum anyway.
_largest_number = CommReducer(
    lambda x, y: select(y > x, y, x), lambda dtype: -math.inf, "max_number"
)


@operator
def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`: one axis, or several together."""
    return _softmax(x, axis, allow_empty=False)


@operator
def masked_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """`softmax`, except that a row that is all minus infinity gives zeros and not NaN."""
    return _softmax(x, axis, allow_empty=True)


def _softmax(x: Tensor, axis: Axes, *, allow_empty: bool) -> Tensor:
    require_float(x)
    wide = widened(x)
    largest = reduce_over(_largest_number, wide, axis)
    if allow_empty:
        largest = elementwise("shift", lambda top: select(top == -float("inf"), 0, top), largest)
    powers = elementwise("powers", lambda v, top: call("exp_below_zero", v - top), wide, largest)
    total = reduce_over(sum_over, powers, axis)
    factor = elementwise(
        "factor", lambda v: select(v == 0, 0, 1 / v) if allow_empty else 1 / v, total
    )
    return elementwise("softmax", lambda v, f: cast(x.dtype, v * f), powers, factor)


@operator
def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """`log(softmax(x))`, which stays finite where the softmax itself underflows."""
    require_float(x)
    wide = widened(x)
    largest = reduce_over(max_over, wide, axis)
    # The largest element adds exactly 1, beside which the rest of a confident row would be lost.
    ties = sum_of(lambda v, top: cast(wide.dtype, v == top), wide, largest, axis=axis)
    rest = sum_of(
        lambda v, top: select(v - top == 0, 0, call("exp", v - top)), wide, largest, axis=axis
    )
    offset = elementwise("offset", lambda r, n: call("log1p", r + (n - 1)), rest, ties)
    return elementwise(
        "log_softmax", lambda v, top, o: cast(x.dtype, v - top - o), wide, largest, offset
    )


@operator
def hardmax(x: Tensor, axis: int = -1) -> Tensor:
    """1 at the first largest element along `axis`, and 0 elsewhere."""
    axis = normal_axis(axis, x.ndim)
    best = reductions.argmax(x, axis, keepdims=True)

    def element(*indices: Expr) -> Expr:
        return cast(x.dtype, best(*indices[:axis], 0, *indices[axis + 1 :]) == indices[axis])

    return compute(x.shape, element, "hardmax")


def _inverse_root(squares: Tensor, count: Expr, epsilon: float) -> Tensor:
    return elementwise("factor", lambda total: 1 / call("sqrt", total / count + epsilon), squares)


def _statistics(x: Tensor, axis: Axes, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean, and 1 over the deviation. The variance takes a pass of its own, since the mean
    of the squares less the square of the mean cancels to nothing far from zero."""
    require_float(x)
    wide = widened(x)
    centre = reductions.mean(wide, axis, keepdims=True)
    squares = sum_of(lambda v, mean: (v - mean) * (v - mean), wide, centre, axis=axis)
    return centre, _inverse_root(squares, count_over(x, axis), epsilon)


def _affine(value: Expr, scale: Expr | None, bias: Expr | None) -> Expr:
    value = value if scale is None else value * scale
    return value if bias is None else value + bias


def require_broadcast(x: Tensor, full: Sequence[Dim], what: str) -> None:
    """Refuse an `x` that cannot be broadcast to `full` without changing that."""
    if x.ndim > len(full):
        raise ShapeError(f"{what} has {x.ndim} axes, expected at most {len(full)}")
    for size, whole in zip(x.shape[::-1], full[::-1], strict=False):
        fits = any_of(size == whole, size == 1)
        require(fits, what + " has size {} where {} or 1 is expected", size, whole)


def _broadcast(x: Tensor | None, indices: Sequence[Expr], full: Sequence[Dim]) -> Expr | None:
    if x is None:
        return None
    require_broadcast(x, full, "the scale or bias")
    return x(*broadcast_indices(x.shape, indices, full))


def _require_per_channel(x: Tensor, **vectors: Tensor | None) -> None:
    require_float(x)
    require_rank(x, "the input", 2, float("inf"))
    for name, vector in vectors.items():
        if vector is not None:
            require_rank(vector, f"the {name}", 1)
            require_equal(vector.shape[0], x.shape[1], f"the channels of the {name}")


@operator
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    axis: Axes = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics over just the axes
    in `axis`. `scale` and `bias` broadcast to `x`."""
    centre, factor = _statistics(x, axis, epsilon)

    def element(*indices: Expr) -> Expr:
        row = broadcast_indices(centre.shape, indices, x.shape)
        value = (x(*indices) - centre(*row)) * factor(*row)
        weights = (_broadcast(one, indices, x.shape) for one in (scale, bias))
        return cast(x.dtype, _affine(value, *weights))

    return compute(x.shape, element, "layer_norm")


@operator
def rms_norm(
    x: Tensor, scale: Tensor | None = None, axis: Axes = -1, epsilon: float = 1e-5
) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, with the mean over `axis`."""
    require_float(x)
    squares = sum_of(lambda v: v * v, widened(x), axis=axis)
    factor = _inverse_root(squares, count_over(x, axis), epsilon)

    def element(*indices: Expr) -> Expr:
        value = x(*indices) * factor(*broadcast_indices(factor.shape, indices, x.shape))
        return cast(x.dtype, _affine(value, _broadcast(scale, indices, x.shape), None))

    return compute(x.shape, element, "rms_norm")


@operator
def group_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    groups: int | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Normalise each of `groups` runs of channels (axis 1) in each sample, then scale and shift
    each channel. By default each channel is a group, which is instance normalisation."""
    _require_per_channel(x, scale=scale, bias=bias)
    batch, channels, *space = x.shape
    count, width = channels, 1
    if groups is not None:
        if groups < 1:
            raise ArgumentError(f"groups must be a positive integer, got {groups}")
        require(
            channels % groups == 0, "{} channels do not divide into {} groups", channels, groups
        )
        count, width = groups, normal(channels // groups)  # type: ignore[assignment]
    grouped = compute(
        (batch, count, width, *space), lambda n, g, c, *at: x(n, g * width + c, *at), "grouped"
    )
    centre, factor = _statistics(grouped, range(2, grouped.ndim), epsilon)

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        group = (n, c // width, *[0] * (grouped.ndim - 2))
        value = (x(n, c, *position) - centre(*group)) * factor(*group)
        weights = (None if one is None else one[c] for one in (scale, bias))
        return cast(x.dtype, _affine(value, *weights))

    return compute(x.shape, element, "group_norm")


@operator
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, each per channel (axis 1)."""
    _require_per_channel(x, scale=scale, bias=bias, mean=mean, variance=variance)
    wide = widened(x)

    def element(n: Expr, c: Expr, *rest: Expr) -> Expr:
        spread = cast(working_dtype(variance.dtype), variance[c])
        factor = scale[c] / call("sqrt", spread + epsilon)
        return cast(x.dtype, (wide(n, c, *rest) - mean[c]) * factor + bias[c])

    return compute(x.shape, element, "batch_norm")


@operator
def lp_normalize(x: Tensor, axis: Axes = -1, order: float = 2) -> Tensor:
    """`x` divided by its norm over `axis`. Zeros stay zeros."""
    require_float(x)
    length = reductions.norm(widened(x), axis, keepdims=True, order=order)
    return elementwise(
        "lp_normalize", lambda v, n: cast(x.dtype, select(n == 0, 0, v / n)), x, length
    )


@operator
def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    """`x / (bias + alpha * m) ** beta`, where `m` is the mean square of `size` channels around
    each. An even `size` reaches one channel further up than down."""
    _require_per_channel(x)
    if size < 1:
        raise ArgumentError(f"size must be a positive integer, got {size}")
    wide, (batch, channels, *space) = widened(x), x.shape

    def square(n: Expr, padded: Expr, *position: Expr) -> Expr:
        c = padded - (size - 1) // 2
        return select(
            all_of(c >= 0, c < channels), wide(n, c, *position) * wide(n, c, *position), 0
        )

    squares, k = compute((batch, channels + size - 1, *space), square, "squares"), reduce_axis(size)
    total = compute(x.shape, lambda n, c, *at: sum_over(squares(n, c + k, *at), axis=k), "window")
    return elementwise(
        "local_response_norm",
        lambda v, s: cast(x.dtype, v * (s * (alpha / size) + bias) ** -beta),
        wide,
        total,
    )
