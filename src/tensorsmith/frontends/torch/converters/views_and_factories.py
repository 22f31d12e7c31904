"""Operators that make tensors, view them or rearrange them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import any_of, cast, select
from tensorsmith.compiler.ir.dtype import FLOAT64, INT64
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import larger, product, same_size, smaller
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops import indexing, movement, slicing
from tensorsmith.compiler.ops.movement import broadcast_to, concatenate, reshape, transpose
from tensorsmith.compiler.ops.operator import operator, require
from tensorsmith.compiler.ops.precision import working_dtype
from tensorsmith.compiler.ops.validate import normal_axes, normal_axis
from tensorsmith.frontends.torch.call import CONVERTERS, Call, Operand, Scalar, converts


@converts("alias", "clone", "detach", "lift_fresh_copy", "_to_copy")
def _same_values(call: Call, x: Value, **_: Any) -> Value:
    return call.tensor(x)


CONVERTERS[torch.ops.prims.convert_element_type.default] = lambda call, x, _: call.tensor(x)


@converts("copy")
def _copy(call: Call, x: Value, source: Operand, *_: Any) -> Any:
    return broadcast_to(call.tensor(source), x.shape)


@converts("full")
def _full(call: Call, shape: Sequence[Dim], value: Operand, **_: Any) -> Any:
    sizes = call.shape(shape)
    # A single half takes any number, as in `scalar_tensor`.
    value = value if same_size(product(sizes), 1) and call.dtype.is_half else call.fitting(value)
    return broadcast_to(call.tensor(value), sizes)


@converts("full_like", "fill")
def _full_like(call: Call, x: Value, value: Operand, **_: Any) -> Any:
    return _full(call, x.shape, value)


@converts("empty.memory_format", "empty_strided", "empty_permuted")
def _empty(call: Call, shape: Sequence[Dim], *_: Any, **__: Any) -> Any:
    return _full(call, shape, 0)


@converts("scalar_tensor")
def _scalar_tensor(call: Call, value: Scalar, **_: Any) -> Value:
    return call.tensor(value)


@converts("arange.start_step")
def _arange(call: Call, start: Scalar, stop: Scalar, step: Scalar = 1, **_: Any) -> Value:
    # PyTorch counts the elements in double precision, whatever their type.
    return call.sizing.arange(start, stop, step, FLOAT64 if call.dtype.is_float else INT64)


@converts("linspace")
def _linspace(call: Call, start: Operand, stop: Operand, count: Dim, **_: Any) -> Any:
    def end(x: Operand) -> Value:
        if isinstance(x, Value) and x.dtype.is_float and call.dtype.is_integer:
            x = indexing.within(x, *call.dtype.limits, "an end of the range")
        return call.tensor(call.fitting(x))

    return evenly_spaced(end(start), end(stop), call.sizing.size(count))


@operator
def evenly_spaced(start: Tensor, stop: Tensor, count: Dim) -> Tensor:
    """Each half is measured from its own end, with one rounding."""
    real = working_dtype(start.dtype) if start.dtype.is_float else FLOAT64
    first, last = cast(real, start()), cast(real, stop())
    step = cast(FLOAT64, select(count > 1, (last - first) / cast(real, count - 1), 0))

    def element(i: Expr) -> Expr:
        is_early = i < larger(count // 2, 1)
        return cast(start.dtype, select(is_early, first + step * i, last - step * (count - 1 - i)))

    return compute((count,), element, "spaced")


@converts("view", "_unsafe_view")
def _view(call: Call, x: Value, shape: Sequence[Dim]) -> Any:
    return reshape(x, call.shape(shape))


@converts("permute")
def _permute(call: Call, x: Value, axes: Sequence[int]) -> Any:
    return transpose(x, axes)


@converts("unsqueeze")
def _unsqueeze(call: Call, x: Value, axis: int) -> Any:
    axis = normal_axis(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@converts("squeeze.dim", "squeeze.dims")
def _squeeze(call: Call, x: Value, axes: int | Sequence[int]) -> Any:
    traced: Any = call.node.args[0]
    dropped = []
    for axis in normal_axes(axes, x.ndim) if x.ndim else ():
        if str(traced.meta["val"].shape[axis]) == "1":
            dropped.append(axis)
        else:
            message = f"squeeze keeps axis {axis} in the exported program, so its size cannot be 1"
            call.sizing.require(x.shape[axis] != 1, message)
    return movement.squeeze(x, dropped)


@converts("expand")
def _expand(call: Call, x: Value, shape: Sequence[Dim], **_: Any) -> Any:
    sizes = enumerate(call.shape(shape), start=-len(shape))
    return broadcast_to(x, [x.shape[at] if same_size(size, -1) else size for at, size in sizes])


@converts("repeat")
def _repeat(call: Call, x: Value, repeats: Sequence[Dim]) -> Any:
    return movement.tile(reshape(x, (1,) * (len(repeats) - x.ndim) + x.shape), call.shape(repeats))


@converts("cat")
def join(call: Call, tensors: Sequence[Value], axis: int = 0) -> Any:
    """An empty vector joins tensors of any rank."""
    rank = max(x.ndim for x in tensors)
    filled = [x for x in tensors if x.ndim == rank and not same_size(x.shape[axis], 0)]
    parts = [call.tensor(x) for x in filled or [max(tensors, key=lambda x: x.ndim)]]
    return concatenate(parts, axis) if parts[1:] else parts[0]


@converts("slice")
def cut(
    call: Call,
    x: Value,
    axis: int = 0,
    start: Dim | None = None,
    stop: Dim | None = None,
    step: Dim = 1,
) -> Value:
    stop = x.shape[axis] if stop is None else stop
    return call.sizing.slice(x, axis, 0 if start is None else start, stop, step)


@converts("select.int")
def _select(call: Call, x: Value, axis: int, index: Dim) -> Any:
    return slicing.take_one(x, index, axis)


@converts("split_with_sizes")
def _split(call: Call, x: Value, sizes: Sequence[Dim], axis: int = 0) -> list[Value]:
    pieces = zip(accumulate([0, *sizes]), call.shape(sizes), strict=False)
    return [slicing.narrow(x, axis, start, count) for start, count in pieces]


@converts("flip")
def _flip(call: Call, x: Value, axes: Sequence[int]) -> Any:
    return slicing.flip(x, axes) if x.ndim else x


def _triangle(upper: bool, call: Call, x: Value, offset: Dim = 0) -> Any:
    return movement.triangle(x, offset, upper)


converts("triu")(partial(_triangle, True))
converts("tril")(partial(_triangle, False))


def _pad(mode: str, call: Call, x: Value, widths: Sequence[Dim], value: Scalar = 0) -> Any:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return movement.pad(
        x, [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1], call.fitting(value), mode
    )


converts("constant_pad_nd")(partial(_pad, "constant"))
converts(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "reflect"))
converts(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "edge"))


@converts("as_strided")
def _as_strided(
    call: Call, x: Value, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None = None
) -> Any:
    source: Any = call.node.args[0]
    traced = source.meta["val"]
    # Strides count in storage, so bring the axes into the order that PyTorch stored them in.
    order = list(traced.dim_order())
    if not traced.permute(order).is_contiguous() or str(traced.storage_offset()) != "0":
        raise UnsupportedError("its input is a view of part of another tensor")
    flat = reshape(transpose(x, order), (-1,))
    return strided_view(flat, call.shape(shape), strides, 0 if offset is None else offset)


@converts("unfold")
def _unfold(call: Call, x: Value, axis: int, size: Dim, step: Dim) -> Any:
    axis = normal_axis(axis, x.ndim)
    others = [at for at in range(x.ndim) if at != axis]
    call.sizing.require(size <= x.shape[axis], "a window of {} exceeds {}", size, x.shape[axis])
    count = call.sizing.size((x.shape[axis] - size) // step + 1)
    windows = strided_view(transpose(x, [*others, axis]), (count, size), (step, 1), 0)
    return transpose(windows, [*range(axis), len(others), *range(axis, len(others)), x.ndim])


@operator
def strided_view(x: Tensor, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim) -> Tensor:
    """The last axis of `x`, viewed as `shape` with `strides`."""
    lead = x.ndim - 1

    def place(indices: Sequence[Dim]) -> Dim:
        return sum((i * stride for i, stride in zip(indices, strides, strict=True)), offset)

    last, is_empty = place([size - 1 for size in shape]), product(shape) == 0
    require(any_of(is_empty, last < x.shape[-1]), "the view ends at {} of {}", last, x.shape[-1])
    return compute((*x.shape[:-1], *shape), lambda *i: x(*i[:lead], place(i[lead:])), "windows")


@converts("diagonal")
def _diagonal(call: Call, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    plane = normal_axes((first, second), x.ndim)
    x = transpose(x, [*(axis for axis in range(x.ndim) if axis not in plane), *plane])
    *others, rows, columns = x.shape
    top, left = max(-offset, 0), max(offset, 0)
    count = larger(smaller(rows - top, columns - left), 0)
    flat = reshape(x, (*others, rows * columns))
    return slicing.strided_slice(flat, -1, top * columns + left, count, columns + 1)
