"""ONNX's operators that cut, pad, gather and scatter."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsmith.common.errors import ModelError, ShapeError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.graph.symbolic import elements_of
from tensorsmith.compiler.ir.build import cast
from tensorsmith.compiler.ir.dtype import INDEX
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import ceil_divide, larger, normal, product, smaller
from tensorsmith.compiler.ops import creation, indexing, logic, movement, selection, slicing
from tensorsmith.compiler.ops.validate import normal_axes, normal_axis, replaced, require_rank
from tensorsmith.frontends.onnx.node import Node, converts, maps


@converts("Slice")
def _slice(node: Node) -> Any:
    x, axes = node.input(0), node.integers("axes", 3, since=10)
    if node.opset < 10:
        starts, ends = node.attribute("starts"), node.attribute("ends")
    else:
        starts, ends = node.indices(1), node.indices(2)
    steps = node.indices(4) if node.optional(4) else [1] * len(starts)
    cut = normal_axes(list(range(len(starts))) if axes is None else axes, x.ndim)
    if not len(starts) == len(ends) == len(cut) == len(steps):
        raise ShapeError("starts, ends, axes and steps must have the same length")
    for axis, start, end, step in zip(cut, starts, ends, steps, strict=True):
        x = node.sizing.slice(x, axis, start, end, step)
    return x


@converts("Split")
def _split(node: Node) -> Any:
    x, count = node.input(0), len(node.proto.output)
    axis = normal_axis(node.attribute("axis", 0), x.ndim)
    sizes = node.sizes(1) if node.optional(1) else node.attribute("split", None)
    if not sizes:
        if node.attribute("num_outputs", count) != count:
            raise ModelError(f"num_outputs is not the number of its outputs, {count}")
        # Only from opset 18 on may the last part be smaller.
        whole = x.shape[axis]
        each = normal(whole // count) if node.opset < 18 else ceil_divide(whole, count)
        ends = [
            each * at if node.opset < 18 else smaller(each * at, whole) for at in range(count + 1)
        ]
        sizes = [normal(stop - start) for start, stop in itertools.pairwise(ends)]
    if len(sizes) != count:
        raise ModelError(f"it has {count} outputs, but sizes for {len(sizes)}")
    return split(node, x, axis, sizes)


def split(node: Node, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    *starts, total = map(normal, itertools.accumulate(sizes, initial=0))
    message = "the parts add up to {}, but the axis has size {}"
    node.sizing.require(total == x.shape[axis], message, total, x.shape[axis])
    return [slicing.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


@converts("Pad")
def _pad(node: Node) -> Any:
    x = node.input(0)
    if node.opset < 11:
        pads, value = node.attribute("pads"), node.attribute("value", 0.0)
    else:
        given = node.scalars(2) if node.optional(2) else []
        pads, value = node.indices(1), given[0] if given else 0
    axes = normal_axes(node.integers("axes", 3, since=0), x.ndim)
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"it has {len(pads)} pads for {len(axes)} axes")
    widths = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    every = [widths.get(axis, (0, 0)) for axis in range(x.ndim)]
    return ops.pad(x, every, value, node.attribute("mode", "constant"))


@converts("CenterCropPad")
def _center_crop_pad(node: Node) -> Any:
    x, sizes = node.input(0), node.sizes(1)
    axes = normal_axes(node.attribute("axes", None), x.ndim)
    if len(sizes) != len(axes):
        raise ShapeError(f"it has {len(sizes)} sizes for {len(axes)} axes")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, size in zip(axes, sizes, strict=True):
        growth = size - x.shape[axis]
        before = normal(larger(growth, 0) // 2 - larger(-growth, 0) // 2)
        widths[axis] = before, normal(growth - before)
    return ops.pad(x, widths)


@converts("Trilu")
def _trilu(node: Node) -> Any:
    offset = node.scalar(1) if node.optional(1) else 0
    return movement.triangle(node.input(0), offset, upper=node.flag("upper", True))


@converts("Gather")
def _gather(node: Node) -> Any:
    x, indices, axis = node.input(0), node.input(1), node.attribute("axis", 0)
    if indices.ndim == 0 and elements_of(indices):
        return slicing.take_one(x, node.indices(1)[0], axis)
    return indexing.gather(x, indices, axis)


maps("GatherElements", indexing.gather_elements, 2, axis=0)
maps("GatherND", indexing.gather_nd, 2, batch_dims=0)
maps("Scatter", indexing.scatter_elements, 3, axis=0, reduction="none")
maps("ScatterElements", indexing.scatter_elements, 3, axis=0, reduction="none")
maps("ScatterND", indexing.scatter_nd, 3, reduction="none")
maps("ReverseSequence", indexing.reverse_sequences, 2, time_axis=0, batch_axis=1)


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Any:
    x, mode = node.input(0), node.attribute("mode", "linear")
    if mode not in ("linear", "circular"):
        raise ModelError(f"the mode cannot be {mode!r}")
    starts = node.optional(2) or node.graph.call(creation.full, x.shape[:1], 0, "int64")
    axis = node.attribute("axis", -2)
    return indexing.overwrite(x, node.input(1), starts, axis, wraps=mode == "circular")


@converts("OneHot")
def _one_hot(node: Node) -> Any:
    indices = ops.cast(node.input(0), "int64")
    depth = node.sizing.size(cast(INDEX, node.scalar(1)))
    if node.opset < 11:
        # A negative index did not yet count from the end.
        indices = logic.where(logic.less(indices, 0), np.array(2**62), indices)
    return indexing.one_hot(indices, node.input(2), depth, node.attribute("axis", -1))


@converts("NonZero")
def _nonzero(node: Node) -> Any:
    return node.sizing.nonzero(node.input(0))


@converts("Compress")
def _compress(node: Node) -> Any:
    (x, axis), condition = _along_axis(node), node.input(1)
    require_rank(condition, "the condition", 1)
    return indexing.gather(x, slicing.take_one(node.sizing.nonzero(condition), 0), axis)


@converts("Unique")
def _unique(node: Node) -> Any:
    x, axis = _along_axis(node)
    others = replaced(range(x.ndim), axis)
    shape = x.shape[axis], product(replaced(x.shape, axis))
    rows = ops.reshape(ops.transpose(x, (axis, *others)), shape)
    firsts, groups, sizes, found = selection.unique_rows(rows, node.flag("sorted", True))
    (count,) = node.sizing.sizes(found)
    firsts, sizes = (slicing.narrow(padded, 0, 0, count) for padded in (firsts, sizes))
    return indexing.gather(x, firsts, axis), firsts, groups, sizes


def _along_axis(node: Node) -> tuple[Value, int]:
    """The first input and the axis to work along. Without one, the input is flattened."""
    x, axis = node.input(0), node.attribute("axis", None)
    if axis is None:
        return ops.reshape(x, (product(x.shape),)), 0
    return x, normal_axis(axis, x.ndim)
