"""Operators that reduce whole axes, and the normalisations built on them."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.ir import build
from tensorsmith.ir.expr import Expr
from tensorsmith.ir.sizes import product
from tensorsmith.lang.define import compute, reduce_axis
from tensorsmith.lang.reducers import CommReducer, max_over, min_over, sum_over
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.broadcasting import elementwise
from tensorsmith.ops.operator import operator, require_equal
from tensorsmith.ops.validate import normal_axes, require_float, require_rank

Axes = int | Sequence[int] | None


def reduce_over(reducer: CommReducer, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    reduced = {at: reduce_axis(x.shape[at], f"r{at}") for at in sorted(normal_axes(axis, x.ndim))}
    kept = [at for at in range(x.ndim) if keepdims or at not in reduced]

    def element(*indices: Expr) -> Expr:
        index = dict(zip(kept, indices, strict=True)) | reduced
        return reducer(x(*(index[at] for at in range(x.ndim))), axis=list(reduced.values()))

    return compute([1 if at in reduced else x.shape[at] for at in kept], element, reducer.name)


@operator
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:  # noqa: A001
    """The sum over `axis`: one, several, or by default all."""
    return reduce_over(sum_over, x, axis, keepdims)


@operator
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:  # noqa: A001
    """The largest element over `axis`, or NaN if there is one."""
    return reduce_over(max_over, x, axis, keepdims)


@operator
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:  # noqa: A001
    """The smallest element over `axis`, or NaN if there is one."""
    return reduce_over(min_over, x, axis, keepdims)


@operator
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`. For integers it rounds toward zero."""
    count = build.as_index(product(x.shape[at] for at in normal_axes(axis, x.ndim)))
    total = sum(x, axis, keepdims)
    return elementwise("mean", lambda v: build.cast(x.dtype, build.binary("/", v, count)), total)


@operator
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    require_float(x)
    largest = max(x, axis, keepdims=True)
    powers = elementwise("powers", lambda v, top: build.call("exp", v - top), x, largest)
    return elementwise(
        "softmax", lambda v, total: v / total, powers, sum(powers, axis, keepdims=True)
    )


@operator
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with one of each per channel (axis 1)."""
    require_float(x)
    require_rank(x, "the input", 2, float("inf"))
    for name, vector in {"scale": scale, "bias": bias, "mean": mean, "variance": variance}.items():
        require_rank(vector, f"the {name}", 1)
        require_equal(vector.shape[0], x.shape[1], f"the channels of the {name}")

    def element(n: Expr, c: Expr, *rest: Expr) -> Expr:
        factor = scale[c] / build.call("sqrt", variance[c] + epsilon)
        return build.cast(x.dtype, (x(n, c, *rest) - mean[c]) * factor + bias[c])

    return compute(x.shape, element, "batch_norm")
