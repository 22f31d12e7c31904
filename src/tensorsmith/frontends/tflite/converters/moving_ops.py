"""TensorFlow Lite's operators that make, reshape, cut, join and pad tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsmith.common.errors import ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.graph.sizing import depends_on_signs
from tensorsmith.compiler.ir.build import as_index, maximum, select
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import normal, product, same_size
from tensorsmith.compiler.ops import creation, movement
from tensorsmith.compiler.ops.broadcasting import broadcast_shape
from tensorsmith.compiler.ops.slicing import flip, narrow, take_one
from tensorsmith.compiler.ops.validate import normal_axis, replaced, require_rank
from tensorsmith.frontends.tflite.step import ALL, FIRST, SECOND, Complex, Step, converts

_END = 1 << 62


def _shape_of(step: Step) -> Sequence[Dim]:
    x = step.item(0)
    return (x.real if isinstance(x, Complex) else step.input(0)).shape


def _vector(step: Step, sizes: Sequence[Dim]) -> Value:
    for size in sizes:
        step.sizing.assume(as_index(size) >= 0)
    return step.graph.from_elements(sizes, (len(sizes),), step.result_type())


@converts("SHAPE", as_stored=True)
def _shape(step: Step) -> Any:
    return _vector(step, _shape_of(step))


@converts("RANK", as_stored=True)
def _rank(step: Step) -> Any:
    return step.graph.from_elements([len(_shape_of(step))], (), "int32")


@converts("BROADCAST_ARGS")
def _broadcast_args(step: Step) -> Any:
    return _vector(step, broadcast_shape(step.sizes(0), step.sizes(1)))


@converts("FILL", moves=SECOND)
def _fill(step: Step) -> Any:
    return movement.broadcast_to(step.input(1, 0), step.sizes(0))


@converts("ZEROS_LIKE")
def _zeros_like(step: Step) -> Any:
    return step.graph.call(creation.full, step.input(0).shape, 0, step.input(0).dtype)


@converts("RANGE")
def _range(step: Step) -> Any:
    start, stop, stride = map(step.scalar, range(3))
    return step.sizing.arange(start, stop, stride, step.result_type())


@converts("DENSIFY", as_stored=True)
def _densify(step: Step) -> Any:
    """Constants are made dense when they are read."""
    return step.input(0)


@converts("RESHAPE", moves=FIRST)
def _reshape(step: Step) -> Any:
    x, stated = step.input(0), list(step["shape"])
    # The oldest files have no second input, and write a scalar's shape as [0].
    has_vector = step.has(1) and step.stored(1).ndim == 1
    target: list[Dim] = step.indices(1) if has_vector else [] if stated == [0] else stated
    signed = [at for at, size in enumerate(target) if depends_on_signs(size)]
    if signed and not any(isinstance(size, int) and size < 0 for size in target):
        known = product(select(n == -1, 1, n) if at in signed else n for at, n in enumerate(target))
        for at in signed:
            target[at] = select(target[at] == -1, product(x.shape) // maximum(known, 1), target[at])
    return ops.reshape(x, [n if isinstance(n, int) else step.sizing.size(n) for n in target])


@converts("EXPAND_DIMS", moves=FIRST)
def _expand_dims(step: Step) -> Any:
    x = step.input(0)
    return _with_axis(x, normal_axis(step.axis(1), x.ndim + 1))


def _with_axis(x: Value, axis: int) -> Any:
    return ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@converts("SQUEEZE", moves=FIRST)
def _squeeze(step: Step) -> Any:
    x = step.input(0)
    if not step["axes"] and not all(isinstance(size, int) for size in x.shape):
        raise UnsupportedError("its rank depends on open sizes", hint="fix them with `shapes=`")
    axes = [normal_axis(axis, x.ndim) for axis in step["axes"]]
    return movement.squeeze(x, sorted({*axes}) or [at for at, n in enumerate(x.shape) if n == 1])


@converts("TRANSPOSE", moves=FIRST)
def _transpose(step: Step) -> Any:
    x = step.input(0)
    return ops.transpose(x, [normal_axis(axis, x.ndim) for axis in step.axes(1)])


@converts("REVERSE_V2", moves=FIRST)
def _reverse(step: Step) -> Any:
    return flip(step.input(0), step.axes(1))


@converts("TILE", moves=FIRST)
def _tile(step: Step) -> Any:
    return movement.tile(step.input(0), step.sizes(1))


@converts("BROADCAST_TO", moves=FIRST)
def _broadcast_to(step: Step) -> Any:
    return movement.broadcast_to(step.input(0), step.sizes(1))


@converts("CONCATENATION", moves=ALL)
def _concatenation(step: Step) -> Any:
    return ops.concatenate(step.all_inputs(), step["axis"])


@converts("PACK", moves=ALL)
def _pack(step: Step) -> Any:
    return movement.stack(step.all_inputs(), step["axis"])


@converts("UNPACK", moves=FIRST)
def _unpack(step: Step) -> Any:
    x, count = step.input(0), len(step.operator.outputs)
    size = x.shape[normal_axis(step["axis"], x.ndim)]
    step.sizing.require(size == count, f"an axis of size {{}} does not have {count} parts", size)
    return [take_one(x, at, step["axis"]) for at in range(count)]


def _parts(step: Step, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    parts: list[Value] = []
    start: Dim = 0
    for size in map(step.sizing.size, sizes):
        parts.append(narrow(x, axis, start, size))
        start = normal(start + size)
    message = "parts of {} in all do not make up an axis of size {}"
    step.sizing.require(start == x.shape[axis], message, start, x.shape[axis])
    return parts


@converts("SPLIT", moves=SECOND)
def _split(step: Step) -> Any:
    x, count = step.input(1), len(step.operator.outputs)
    axis = normal_axis(step.axis(0), x.ndim)
    return _parts(step, x, axis, [x.shape[axis] // count for _ in range(count)])


@converts("SPLIT_V", moves=FIRST)
def _split_v(step: Step) -> Any:
    x, sizes = step.input(0), step.indices(1)
    axis = normal_axis(step.axis(2), x.ndim)
    rest = x.shape[axis] - sum(size for size in sizes if not same_size(size, -1))
    return _parts(step, x, axis, [rest if same_size(size, -1) else size for size in sizes])


@converts("SLICE", moves=FIRST)
def _slice(step: Step) -> Any:
    x = step.input(0)
    for axis, (start, size) in enumerate(
        zip(step.sizes(1, x.ndim), step.indices(2, x.ndim), strict=True)
    ):
        size = step.sizing.size(select(size == -1, x.shape[axis] - start, size))
        x = (
            x
            if same_size(start, 0) and same_size(size, x.shape[axis])
            else narrow(x, axis, start, size)
        )
    return x


@converts("STRIDED_SLICE", moves=FIRST)
def _strided_slice(step: Step) -> Any:
    """Python's indexing, with a bit of each mask for each item between the brackets."""
    x, starts = step.input(0), step.indices(1)
    stops, strides = (step.indices(at, len(starts)) for at in (2, 3))

    def is_set(mask: str, at: int) -> bool:
        return bool(step[f"{mask}_mask"] >> at & 1)

    axis = 0
    for at, (start, stop, stride) in enumerate(zip(starts, stops, strides, strict=True)):
        if is_set("ellipsis", at):
            later = sum(not is_set("new_axis", other) for other in range(at + 1, len(starts)))
            axis = max(x.ndim - later, axis)
        elif is_set("new_axis", at):
            x, axis = _with_axis(x, axis), axis + 1
        elif is_set("shrink", at):
            x = take_one(x, 0 if is_set("begin", at) else start, axis)
        else:
            end = step.sizing.simplify.size(select(stride > 0, _END, -_END))
            if step["offset"]:
                size = x.shape[normal_axis(axis, x.ndim)]
                stop = step.sizing.simplify.size(select(start < 0, start + size, start) + stop)
            start, stop = -end if is_set("begin", at) else start, end if is_set("end", at) else stop
            x, axis = step.sizing.slice(x, axis, start, stop, stride), axis + 1
    return x


def _pairs(sizes: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    return list(zip(sizes[::2], sizes[1::2], strict=True))


def _zero(step: Step) -> int:
    levels = step.tensor(0).quantization
    return int(levels.zero_point[0]) if levels and step.on_levels else 0


@converts("PAD", "PADV2", moves=slice(0, 3, 2))
def _pad(step: Step) -> Any:
    x, value = step.input(0), step.scalar(2) if step.has(2) else _zero(step)
    return ops.pad(x, _pairs(step.sizes(1, 2 * x.ndim)), value)


@converts("MIRROR_PAD", moves=FIRST)
def _mirror_pad(step: Step) -> Any:
    x = step.input(0)
    widths = _pairs(step.sizes(1, 2 * x.ndim))
    if not step["symmetric"]:
        return ops.pad(x, widths, mode="reflect")
    for axis, (before, after) in enumerate(widths):
        if not (same_size(before, 0) and same_size(after, 0)):
            last = step.sizing.size(x.shape[axis] - after)
            first, end = (flip(narrow(x, axis, *at), [axis]) for at in ((0, before), (last, after)))
            x = ops.concatenate([first, x, end], axis)
    return x


def _divided(step: Step, size: Dim, parts: Dim) -> Dim:
    if not isinstance(parts, int) or parts < 1:
        raise ModelError(f"a block cannot have the size {parts}")
    step.sizing.require(size % parts == 0, f"the size {{}} is no multiple of {parts}", size)
    return normal(size // parts)


def _regrouped(x: Value, split: Sequence[Dim], axes: Sequence[int], shape: Sequence[Dim]) -> Any:
    return ops.reshape(ops.transpose(ops.reshape(x, split), axes), list(map(normal, shape)))


@converts("DEPTH_TO_SPACE", moves=FIRST)
def _depth_to_space(step: Step) -> Any:
    x, block = step.input(0, 4), step["block"]
    n, h, w, c = *x.shape[:3], _divided(step, _divided(step, x.shape[3], block), block)
    split = n, h, w, block, block, c
    return _regrouped(x, split, (0, 1, 3, 2, 4, 5), (n, h * block, w * block, c))


@converts("SPACE_TO_DEPTH", moves=FIRST)
def _space_to_depth(step: Step) -> Any:
    x, block = step.input(0, 4), step["block"]
    n, c, (h, w) = x.shape[0], x.shape[3], (_divided(step, size, block) for size in x.shape[1:3])
    split = n, h, block, w, block, c
    return _regrouped(x, split, (0, 1, 3, 2, 4, 5), (n, h, w, c * block * block))


def _blocks(step: Step) -> tuple[Value, list[int], list[tuple[Dim, Dim]]]:
    """The input, the size of a block along each axis of space, and the margins of all axes."""
    x, blocks = step.input(0), step.axes(1)
    require_rank(x, "the input", len(blocks) + 1, math.inf)
    if min(blocks, default=0) < 1:
        raise ShapeError(f"a block cannot have the sizes {blocks}")
    margins = [(0, 0), *_pairs(step.sizes(2, 2 * len(blocks)))]
    return x, blocks, margins + [(0, 0)] * (x.ndim - len(margins))


@converts("SPACE_TO_BATCH_ND", moves=FIRST)
def _space_to_batch(step: Step) -> Any:
    x, blocks, margins = _blocks(step)
    x, end = ops.pad(x, margins, _zero(step)), 2 * len(blocks) + 1
    sizes = [_divided(step, *pair) for pair in zip(x.shape[1:], blocks, strict=False)]
    rest = x.shape[len(blocks) + 1 :]
    split = x.shape[0], *(n for pair in zip(sizes, blocks, strict=True) for n in pair), *rest
    axes = *range(2, end, 2), 0, *range(1, end, 2), *range(end, len(split))
    return _regrouped(x, split, axes, (x.shape[0] * math.prod(blocks), *sizes, *rest))


@converts("BATCH_TO_SPACE_ND", moves=FIRST)
def _batch_to_space(step: Step) -> Any:
    x, blocks, margins = _blocks(step)
    count, shape = len(blocks), replaced(x.shape, 0, _divided(step, x.shape[0], math.prod(blocks)))
    space = (axis for at in range(count) for axis in (count + 1 + at, at))
    axes = count, *space, *range(2 * count + 1, count + x.ndim)
    sizes = [size * block for size, block in zip(shape[1:], blocks, strict=False)]
    x = _regrouped(x, (*blocks, *shape), axes, (shape[0], *sizes, *shape[count + 1 :]))
    for axis, (before, after) in enumerate(margins):
        x = narrow(x, axis, before, step.sizing.size(x.shape[axis] - before - after))
    return x
