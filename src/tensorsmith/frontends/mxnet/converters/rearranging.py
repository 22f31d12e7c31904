"""MXNet's operators that only move elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from tensorsmith.common.errors import ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import format_shape, normal, product, same_size
from tensorsmith.compiler.ops import movement
from tensorsmith.compiler.ops.slicing import take_one
from tensorsmith.compiler.ops.validate import normal_axis, replaced, require_rank
from tensorsmith.frontends.mxnet.symbol_node import Node, converts

# What numbers below 1 stand for in the target of a reshape.
_SAME, _INFERRED, _REST, _MERGED, _SPLIT = 0, -1, -2, -3, -4
_FAR = 2**63 - 1
_MOST_PARTS = 1024


def flattened(x: Value) -> Any:
    require_rank(x, "the input", 1, float("inf"))
    return ops.reshape(x, [x.shape[0], product(x.shape[1:])])


def swapped(x: Value, first: int, second: int) -> Any:
    order = list(range(x.ndim))
    first, second = normal_axis(first, x.ndim), normal_axis(second, x.ndim)
    order[first], order[second] = second, first
    return x if first == second else ops.transpose(x, order)


@converts("Flatten", "flatten")
def _flatten(node: Node) -> Any:
    return flattened(node.input(0))


@converts("Reshape", "reshape")
def _reshape(node: Node) -> Any:
    x, codes, order = node.input(0), node.integers("shape"), -1 if node.flag("reverse") else 1
    try:
        sizes = _decode(codes[::order], list(x.shape[::order]))
    except IndexError:
        shapes = format_shape(codes), format_shape(x.shape)
        raise ShapeError("the target {} does not fit the shape {}".format(*shapes)) from None
    return ops.reshape(x, sizes[::order])


def _decode(target: Sequence[int], old: list[Dim]) -> list[Dim]:
    """Each entry of `target` uses up sizes from the front of `old`."""
    codes = list(target)
    new: list[Dim] = []
    while codes:
        code = codes.pop(0)
        if code == _SAME:
            new.append(old.pop(0))
        elif code == _REST:
            new, old = new + old, []
        elif code == _MERGED:
            new.append(product([old.pop(0), old.pop(0)]))
        elif code == _SPLIT:
            size, pair = old.pop(0), (codes.pop(0), codes.pop(0))
            new += [normal(size // max(*pair, 1)) if n == _INFERRED else n for n in pair]
        else:
            new, old = [*new, code], old[1:]
    return new


@converts("transpose")
def _transpose(node: Node) -> Any:
    return ops.transpose(node.input(0), node.integers("axes", None))


@converts("SwapAxis", "swapaxes")
def _swap_axes(node: Node) -> Any:
    return swapped(node.input(0), node.integer("dim1", 0), node.integer("dim2", 0))


@converts("expand_dims")
def _expand_dims(node: Node) -> Any:
    x = node.input(0)
    axis = normal_axis(node.integer("axis"), x.ndim + 1)
    return ops.reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])


@converts("squeeze")
def _squeeze(node: Node) -> Any:
    x, axes = node.input(0), node.integers("axis", None)
    if axes is None and not all(isinstance(size, int) for size in x.shape):
        raise UnsupportedError("without `axis`, its rank depends on open sizes", hint="fix them")
    y = movement.squeeze(x, axes or [at for at, size in enumerate(x.shape) if same_size(size, 1)])
    return y if y.ndim else ops.reshape(y, [1])


@converts("Concat", "concat")
def _concat(node: Node) -> Any:
    return ops.concatenate(node.all_inputs(), node.integer("dim", 1))


@converts("SliceChannel", "split")
def _split(node: Node) -> Any:
    x, count = node.input(0), node.integer("num_outputs")
    axis = normal_axis(node.integer("axis", 1), x.ndim)
    if not 1 <= count <= _MOST_PARTS:
        raise ModelError(f"num_outputs must be from 1 to {_MOST_PARTS}, got {count}")
    size = normal(x.shape[axis] // count)
    rows = ops.reshape(x, replaced(x.shape, axis, count, size))
    parts = [take_one(rows, at, axis) for at in range(count)]
    return [movement.squeeze(y, [axis]) for y in parts] if node.flag("squeeze_axis") else parts


def _cut(node: Node, x: Value, axis: int, start: int | None, end: int | None, step: int) -> Value:
    first, last = (0, _FAR) if step > 0 else (-1, -_FAR)
    start, end = first if start is None else start, last if end is None else end
    return node.sizing.slice(x, normal_axis(axis, x.ndim), start, end, step)


@converts("slice_axis")
def _slice_axis(node: Node) -> Any:
    ends = node.integer("begin"), node.integer("end", None)
    return _cut(node, node.input(0), node.integer("axis"), *ends, 1)


@converts("slice", "crop")
def _slice(node: Node) -> Any:
    x, ranges = node.input(0), zip_longest(*map(node.bounds, ("begin", "end", "step")))
    for axis, (start, end, step) in enumerate(ranges):
        x = _cut(node, x, axis, start, end, step or 1)
    return x


@converts("Pad", "pad")
def _pad(node: Node) -> Any:
    widths = node.integers("pad_width")
    pairs = list(zip(widths[::2], widths[1::2], strict=False))
    return ops.pad(node.input(0), pairs, node.real("constant_value", 0.0), node.text("mode"))
