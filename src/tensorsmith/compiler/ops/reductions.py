"""Operators that reduce whole axes: one, several, none, or by default all."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorsmith.compiler.ir import build
from tensorsmith.compiler.ir.dtype import FLOAT64, INT64
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.ir.sizes import product
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import (
    CommReducer,
    max_over,
    min_over,
    product_over,
    sum_over,
)
from tensorsmith.compiler.ops.broadcasting import elementwise
from tensorsmith.compiler.ops.operator import operator, require
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.compiler.ops.validate import normal_axes, normal_axis, require_float

Axes = int | Sequence[int] | None


def reduce_over(reducer: CommReducer, x: Tensor, axis: Axes, keepdims: bool = True) -> Tensor:
    reduced = {at: reduce_axis(x.shape[at], f"r{at}") for at in sorted(normal_axes(axis, x.ndim))}
    kept = [at for at in range(x.ndim) if keepdims or at not in reduced]

    def element(*indices: Expr) -> Expr:
        index = dict(zip(kept, indices, strict=True)) | reduced
        value = x(*(index[at] for at in range(x.ndim)))
        return reducer(value, axis=list(reduced.values())) if reduced else value

    return compute([1 if at in reduced else x.shape[at] for at in kept], element, reducer.name)


def sum_of(
    term: Callable[..., Expr], *operands: Tensor, axis: Axes, keepdims: bool = True
) -> Tensor:
    """The sum of `term` of the matching elements of `operands`."""
    return reduce_over(sum_over, elementwise("terms", term, *operands), axis, keepdims)


def count_over(x: Tensor, axis: Axes) -> Expr:
    """How many elements of `x` go into each result."""
    return build.as_index(product(x.shape[at] for at in normal_axes(axis, x.ndim)))


def _real(x: Tensor) -> Tensor:
    return widened(x) if x.dtype.is_float else converted(x, FLOAT64)


@operator
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:  # noqa: A001
    """The sum over `axis`: one, several, or by default all."""
    return converted(reduce_over(sum_over, widened(x), axis, keepdims), x.dtype)


@operator
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`."""
    return converted(reduce_over(product_over, widened(x), axis, keepdims), x.dtype)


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
    wide = widened(x) if x.dtype.is_float or x.dtype.bits == 64 else converted(x, INT64)
    total = reduce_over(sum_over, wide, axis, keepdims)
    count = build.cast(wide.dtype, count_over(x, axis))
    return elementwise("mean", lambda v: build.cast(x.dtype, build.binary("/", v, count)), total)


@operator
def variance(x: Tensor, axis: Axes = None, keepdims: bool = False, correction: float = 0) -> Tensor:
    """The sum of squared distances from the mean, divided by their count less `correction`."""
    require_float(x)
    wide = widened(x)
    centre = mean(wide, axis, keepdims=True)
    total = sum_of(lambda v, m: (v - m) * (v - m), wide, centre, axis=axis, keepdims=keepdims)
    count = build.maximum(build.cast(wide.dtype, count_over(x, axis)) - correction, 0)
    return elementwise("variance", lambda v: build.cast(x.dtype, v / count), total)


@operator
def sum_of_squares(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum of `x * x` over `axis`."""
    return converted(sum_of(lambda v: v * v, widened(x), axis=axis, keepdims=keepdims), x.dtype)


@operator
def norm(x: Tensor, axis: Axes = None, keepdims: bool = False, order: float = 2) -> Tensor:
    """The `order`th root of the sum of `|x| ** order` over `axis`."""
    if order == 1:
        return converted(sum_of(abs, widened(x), axis=axis, keepdims=keepdims), x.dtype)
    if order == 2:
        total = sum_of_squares(_real(x), axis, keepdims)
        return elementwise("norm", lambda v: build.cast(x.dtype, build.call("sqrt", v)), total)
    total = sum_of(lambda v: abs(v) ** order, _real(x), axis=axis, keepdims=keepdims)
    return elementwise("norm", lambda v: build.cast(x.dtype, v ** (1 / order)), total)


@operator
def log_sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The logarithm of the sum over `axis`."""
    total = reduce_over(sum_over, _real(x), axis, keepdims)
    return elementwise("log_sum", lambda v: build.cast(x.dtype, build.call("log", v)), total)


@operator
def log_sum_exp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The logarithm of the sum of `exp(x)` over `axis`, without overflow."""
    wide, reduced = _real(x), normal_axes(axis, x.ndim)
    largest = reduce_over(max_over, wide, axis)
    shift = elementwise("shift", lambda v: build.select(abs(v) < float("inf"), v, 0), largest)
    total = sum_of(lambda v, top: build.call("exp", v - top), wide, shift, axis=axis)
    kept = [at for at in range(x.ndim) if keepdims or at not in reduced]

    def element(*indices: Expr) -> Expr:
        index = [indices[kept.index(at)] if at in kept else 0 for at in range(x.ndim)]
        return build.cast(x.dtype, build.call("log", total(*index)) + shift(*index))

    return compute([total.shape[at] for at in kept], element, "log_sum_exp")


def _position_of(extreme: CommReducer, x: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    """Two plain reductions, the extreme and then its place, vectorise where a paired one cannot."""
    axis = normal_axis(axis, x.ndim)
    size = x.shape[axis]
    require(size > 0, "an empty axis has no largest or smallest element")
    best = reduce_over(extreme, x, axis)

    def candidate(*indices: Expr) -> Expr:
        value, wanted = x(*indices), best(*indices[:axis], 0, *indices[axis + 1 :])
        return build.select(
            (value == wanted) | (value != value), indices[axis], 0 if last else size
        )

    places = compute(x.shape, candidate, "places")
    return reduce_over(max_over if last else min_over, places, axis, keepdims)


@operator
def argmax(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """Where along `axis` the first, or `last`, largest element is. NaN counts as the largest."""
    return _position_of(max_over, x, axis, keepdims, last)


@operator
def argmin(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """Where along `axis` the first, or `last`, smallest element is. NaN counts as the smallest."""
    return _position_of(min_over, x, axis, keepdims, last)
