"""TensorFlow Lite's operators that read or write at indices from data, or that find indices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorsmith.common.errors import ShapeError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import maximum, minimum
from tensorsmith.compiler.ir.dtype import INT32
from tensorsmith.compiler.ops import creation, indexing, logic, movement, reductions
from tensorsmith.compiler.ops.precision import converted
from tensorsmith.compiler.ops.slicing import narrow
from tensorsmith.compiler.ops.sorting import top_k
from tensorsmith.compiler.ops.validate import normal_axis, require_rank
from tensorsmith.frontends.tflite.step import FIRST, SECOND, Step, converts

_SEGMENTS = {"UNSORTED_SEGMENT_SUM": "add", "UNSORTED_SEGMENT_PROD": "mul"}
_SEGMENTS |= {"UNSORTED_SEGMENT_MAX": "max", "UNSORTED_SEGMENT_MIN": "min"}


def _column(x: Value) -> Any:
    return ops.reshape(x, (*x.shape, 1))


@converts("GATHER", moves=FIRST)
def _gather(step: Step) -> Any:
    x, indices = step.input(0), step.stored(1)
    axis, batch = normal_axis(step["axis"], x.ndim), step["batch_dims"]
    batch += indices.ndim if batch < 0 else 0
    if not batch:
        return ops.gather(x, indices, axis, from_end=False)
    if not 0 < batch <= min(axis, indices.ndim):
        raise ShapeError(f"it cannot have {batch} batch axes")
    # The axes between those of the batch and the indexed one count as the batch's too.
    inner = indices.shape[batch:]
    indices = ops.reshape(indices, (*indices.shape[:batch], *[1] * (axis - batch), *inner, 1))
    return indexing.gather_nd(x, movement.broadcast_to(indices, (*x.shape[:axis], *inner, 1)), axis)


@converts("EMBEDDING_LOOKUP", moves=SECOND)
def _embedding_lookup(step: Step) -> Any:
    return ops.gather(step.input(1), step.stored(0), 0, from_end=False)


@converts("GATHER_ND", moves=FIRST)
def _gather_nd(step: Step) -> Any:
    return indexing.gather_nd(step.input(0), step.stored(1))


@converts("SCATTER_ND")
def _scatter_nd(step: Step) -> Any:
    updates = step.input(1)
    zeros = step.graph.call(creation.full, step.sizes(2), 0, updates.dtype)
    reduction = "max" if updates.dtype.kind == "bool" else "add"
    return indexing.scatter_nd(zeros, step.stored(0), updates, reduction)


@converts("SPARSE_TO_DENSE")
def _sparse_to_dense(step: Step) -> Any:
    indices = step.stored(0)
    indices = indices if indices.ndim == 2 else ops.reshape(indices, (-1, 1))
    dense = movement.broadcast_to(ops.reshape(step.input(3), ()), step.sizes(1))
    values = movement.broadcast_to(step.input(2), indices.shape[:1])
    return indexing.scatter_nd(dense, indices, values)


@converts("SEGMENT_SUM", *_SEGMENTS)
def _segments(step: Step) -> Any:
    """A negative segment goes to a row before the others, which is dropped."""
    x, segments = step.input(0), step.stored(1)
    reduction = _SEGMENTS.get(step.operator.name, "add")
    (count,) = step.sizes(2, 1) if step.has(2) else step.sizing.sizes(reductions.max(segments) + 1)
    low, high = (
        (float(np.finfo("f").min), float(np.finfo("f").max)) if x.dtype.is_float else x.dtype.limits
    )
    first = {"add": 0, "mul": 1, "max": low, "min": high}[reduction]
    rows = step.graph.call(creation.full, (count + 1, *x.shape[segments.ndim :]), first, x.dtype)
    rows = indexing.scatter_nd(rows, _column(ops.maximum(segments, -1) + 1), x, reduction)
    return narrow(rows, 0, 1, count)


@converts("DYNAMIC_UPDATE_SLICE", moves=slice(2))
def _dynamic_update_slice(step: Step) -> Any:
    x = step.input(0)
    update, widths = step.input(1, x.ndim), []
    for start, size, part in zip(step.indices(2, x.ndim), x.shape, update.shape, strict=True):
        start = step.sizing.size(minimum(maximum(start, 0), size - part))
        widths.append((start, step.sizing.size(size - part - start)))
    inside = ops.pad(step.graph.call(creation.full, update.shape, True, "bool"), widths, False)
    return logic.where(inside, ops.pad(update, widths), x)


@converts("ONE_HOT")
def _one_hot(step: Step) -> Any:
    indices, (depth,) = step.stored(0), step.sizes(1, 1)
    axis = normal_axis(step["axis"], indices.ndim + 1)
    classes = step.sizing.arange(0, depth, 1, indices.dtype)
    classes = ops.reshape(classes, (depth, *[1] * (indices.ndim - axis)))
    indices = ops.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    on, off = (ops.reshape(step.input(at), ()) for at in (2, 3))
    return logic.where(logic.equal(indices, classes), on, off)


def _on_diagonal(step: Step, diagonal: Value, rest: Any, shape: Any) -> Any:
    rows, columns = shape
    diagonal = ops.pad(diagonal, [*[(0, 0)] * (diagonal.ndim - 1), (0, rows - diagonal.shape[-1])])
    return logic.where(
        step.graph.call(creation.eye, rows, columns, 0, "bool"), _column(diagonal), rest
    )


@converts("MATRIX_DIAG")
def _matrix_diag(step: Step) -> Any:
    require_rank(x := step.input(0), "the diagonal", 1, math.inf)
    return _on_diagonal(step, x, 0, x.shape[-1:] * 2)


@converts("MATRIX_SET_DIAG")
def _matrix_set_diag(step: Step) -> Any:
    require_rank(x := step.input(0), "the matrix", 2, math.inf)
    return _on_diagonal(step, step.input(1, x.ndim - 1), x, x.shape[-2:])


@converts("REVERSE_SEQUENCE", moves=FIRST)
def _reverse_sequence(step: Step) -> Any:
    axes = step["time_axis"], step["batch_axis"]
    return indexing.reverse_sequences(step.input(0), step.stored(1), *axes)


@converts("TOPK_V2")
def _top_k(step: Step) -> Any:
    values, indices = top_k(step.input(0), *step.sizes(1, 1))
    return values, converted(indices, step.result_type(1))


@converts("WHERE")
def _where(step: Step) -> Any:
    return ops.transpose(step.sizing.nonzero(step.input(0)), (1, 0))


@converts("BUCKETIZE")
def _bucketize(step: Step) -> Any:
    x = step.input(0)
    x = x if x.dtype.is_float else ops.cast(x, "float64")
    passed = logic.greater_equal(_column(x), np.array(step["boundaries"], x.dtype.numpy))
    return reductions.sum(ops.cast(passed, INT32), -1)
