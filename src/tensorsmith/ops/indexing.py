"""Operators that read or write at indices from data. Negative ones count from the end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from tensorsmith.errors import ArgumentError, ArgumentTypeError, ShapeError
from tensorsmith.ir import build
from tensorsmith.ir.build import all_of, as_index, cast, select
from tensorsmith.ir.dtype import as_dtype
from tensorsmith.ir.expr import BinaryOp, Checked, Dim, Expr
from tensorsmith.ir.sizes import format_shape, larger
from tensorsmith.lang.define import compute
from tensorsmith.lang.loops import Loops
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.operator import operator, require, require_equal
from tensorsmith.ops.precision import working_dtype
from tensorsmith.ops.validate import common_dtype, normal_axes, normal_axis, replaced, require_rank

# Given the indices of an update, the element that it goes to.
Target: TypeAlias = Callable[[Sequence[Expr]], Sequence[Expr]]

_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": lambda old, new: old + new,
    "mean": lambda old, new: old + new,
    "mul": lambda old, new: old * new,
    "max": build.maximum,
    "min": build.minimum,
}


def _position(index: Expr, size: Dim) -> Expr:
    """An index that is out of range stays as it is, so that the error shows it."""
    if not index.dtype.is_integer:
        raise ArgumentTypeError(f"the indices must be integers, got {index.dtype}")
    index = as_index(index)
    return select((index < 0) & (index >= -size), index + size, index)


@operator
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The slices of `x` at `indices`, whose axes take the place of `axis`."""
    axis = normal_axis(axis, x.ndim)
    end = axis + indices.ndim

    def element(*i: Expr) -> Expr:
        return x(*i[:axis], _position(indices(*i[axis:end]), x.shape[axis]), *i[end:])

    return compute(replaced(x.shape, axis, *indices.shape), element, "gather")


@operator
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """For each of `indices`, the element of `x` at its own place but at that index along `axis`."""
    target = _along_axis(x, indices, axis)
    return compute(indices.shape, lambda *i: x(*target(i)), "gather_elements")


@operator
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The slices of `x` whose leading indices lie along the last axis of `indices`."""
    shape, target = _by_tuples(x, indices, batch_dims)
    return compute(shape, lambda *i: x(*target(i)), "gather_nd")


@operator
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    """`x` with `updates` at the places that `gather_elements` would read.

    `reduction` says how they meet what is there: "none", "add", "mul", "max", "min" or "mean".
    """
    return _scatter(x, updates, indices.shape, _along_axis(x, indices, axis), reduction)


@operator
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """`x` with `updates` at the places that `gather_nd` would read."""
    return _scatter(x, updates, *_by_tuples(x, indices, 0), reduction)


def _along_axis(x: Tensor, indices: Tensor, axis: int) -> Target:
    require_rank(indices, "the tensor of indices", x.ndim)
    axis = normal_axis(axis, x.ndim)
    for at, (found, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        message = f"the indices have size {{}} along axis {at}, and the data only {{}}"
        require(at == axis or found <= size, message, found, size)
    return lambda i: replaced(i, axis, _position(indices(*i), x.shape[axis]))


def _by_tuples(x: Tensor, indices: Tensor, batch: int) -> tuple[Sequence[Dim], Target]:
    require_rank(indices, "the tensor of indices", max(batch, 0) + 1, float("inf"))
    *outer, length = indices.shape
    if batch < 0 or not isinstance(length, int) or batch + length > x.ndim:
        raise ShapeError(
            f"indices of shape {format_shape(indices.shape)} cannot address a tensor of shape "
            f"{format_shape(x.shape)}" + (f" behind {batch} batch axes" if batch else "")
        )
    for at in range(batch):
        require_equal(outer[at], x.shape[at], f"the size of the indices along axis {at}")
    addressed = x.shape[batch : batch + length]

    def target(i: Sequence[Expr]) -> Sequence[Expr]:
        own = (_position(indices(*i[: len(outer)], at), n) for at, n in enumerate(addressed))
        return (*i[:batch], *own, *i[len(outer) :])

    return (*outer, *x.shape[batch + length :]), target


def _scatter(
    x: Tensor, updates: Tensor, shape: Sequence[Dim], target: Target, reduction: str
) -> Tensor:
    dtype = common_dtype(x, updates)
    if reduction != "none" and reduction not in _COMBINE:
        raise ArgumentError(f"the reduction is none, {', '.join(_COMBINE)}, not {reduction!r}")
    require_rank(updates, "the tensor of updates", len(shape))
    for at, size in enumerate(shape):
        require_equal(updates.shape[at], size, f"the size of the updates along axis {at}")
    is_mean = reduction == "mean"
    if is_mean:
        dtype = working_dtype(dtype) if dtype.is_float else as_dtype(f"{dtype.kind}64")
    b = Loops("scatter")
    out = b.output(x.shape, dtype)
    counts = b.output(x.shape, dtype) if is_mean else None
    with every_index(b, x.shape) as i:
        out[i] = x[i]
        if counts:
            counts[i] = 1
    with every_index(b, shape) as i:
        place, new = tuple(target(i)), cast(dtype, updates[i])
        out[place] = new if reduction == "none" else _COMBINE[reduction](out[place], new)
        if counts:
            counts[place] += 1
    result: Any = b.finish()
    if not is_mean:
        return result  # type: ignore[no-any-return]
    divide: BinaryOp = "/" if dtype.is_float else "//"
    total, count = result
    return compute(
        x.shape, lambda *i: cast(x.dtype, build.binary(divide, total[i], count[i])), "mean"
    )


@contextmanager
def every_index(b: Loops, shape: Sequence[Dim]) -> Iterator[tuple[Expr, ...]]:
    """Loops over `shape` in row-major order."""
    with ExitStack() as loops:
        yield tuple(loops.enter_context(b.range(size)) for size in shape)


@operator
def one_hot(indices: Tensor, values: Tensor, depth: Dim, axis: int = -1) -> Tensor:
    """`values[1]` at each index along the new `axis`, and `values[0]` elsewhere."""
    require_rank(values, "the pair of values", 1)
    require_equal(values.shape[0], 2, "the number of values")
    axis = normal_axis(axis, indices.ndim + 1)

    def element(*i: Expr) -> Expr:
        hot = _position(indices(*replaced(i, axis)), depth) == i[axis]
        return select(hot, values[1], values[0])

    return compute((*indices.shape[:axis], depth, *indices.shape[axis:]), element, "one_hot")


@operator
def reverse_sequences(x: Tensor, lengths: Tensor, time_axis: int, batch_axis: int) -> Tensor:
    """`x` with the first `lengths[n]` steps of each sequence `n` in reverse order."""
    time, batch = normal_axes((time_axis, batch_axis), x.ndim)
    require_rank(lengths, "the tensor of lengths", 1)
    require_equal(lengths.shape[0], x.shape[batch], "the number of lengths")

    def element(*i: Expr) -> Expr:
        length, step = as_index(lengths[i[batch]]), i[time]
        return x(*replaced(i, time, select(step < length, length - 1 - step, step)))

    return compute(x.shape, element, "reverse_sequences")


@operator
def overwrite(x: Tensor, update: Tensor, starts: Tensor, axis: int, wraps: bool = False) -> Tensor:
    """`x` with `update[n]` written along `axis` of `x[n]`, from `starts[n]` on."""
    common_dtype(x, update)
    require_rank(update, "the update", x.ndim)
    require_rank(starts, "the tensor of starts", 1)
    if not (axis := normal_axis(axis, x.ndim)):
        raise ArgumentError("axis 0 is the batch, and cannot be the one to write along")
    for at in replaced(range(x.ndim), axis):
        require_equal(update.shape[at], x.shape[at], f"the size of the update along axis {at}")
    require_equal(starts.shape[0], x.shape[0], "the number of starts")
    size, length = as_index(x.shape[axis]), as_index(update.shape[axis])
    require(length <= size, "an update of length {} does not fit into {}", length, size)

    def element(*i: Expr) -> Expr:
        start = as_index(starts[i[0]])
        if wraps:
            step = (i[axis] - start) % larger(size, 1)
        else:
            fits = (start >= 0) & (start <= size - length)
            message = "an update of length {} at {} does not fit into {}"
            step = i[axis] - Checked(start, fits, "IndexError", message, (length, start, size))
        return select(all_of(step >= 0, step < length), update(*replaced(i, axis, step)), x[i])

    return compute(x.shape, element, "overwrite")
