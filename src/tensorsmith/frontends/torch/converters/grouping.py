"""Searching, and operators on groups of elements: equal ones, segments and bags."""

from __future__ import annotations

import math
from typing import Any

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import INT32, INT64
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import larger, product
from tensorsmith.compiler.ops.indexing import within
from tensorsmith.compiler.ops.precision import widened
from tensorsmith.compiler.ops.searching import search_sorted
from tensorsmith.compiler.ops.selection import unique_rows
from tensorsmith.compiler.ops.validate import normal_axis, replaced
from tensorsmith.frontends.torch.call import Call, Operand, converts


def _positions(call: Call, count: Dim) -> Value:
    return call.sizing.arange(0, count, 1, INT64)


def _filled(call: Call, shape: Any, value: float, like: Value) -> Any:
    return ops.broadcast_to(call.tensor(value, like.dtype), shape)


@converts("searchsorted")
def _search(
    call: Call, table: Value, x: Operand, *, sorter: Value | None = None, **options: Any
) -> Any:
    table = ops.gather_elements(table, sorter, -1, from_end=False) if sorter else table
    right = options.get("right", False) or options.get("side") == "right"
    return search_sorted(call.tensor(table, call.promoted), call.tensor(x, call.promoted), right)


@converts("bucketize")
def _bucketize(call: Call, x: Operand, table: Value, **options: Any) -> Any:
    return _search(call, table, x, **options)


@converts("repeat_interleave.Tensor")
def _repeated(call: Call, counts: Value, *, output_size: Dim | None = None) -> Any:
    counts = within(call.tensor(counts, INT64), 0, int(INT32.limits[1]), "a count")
    [total] = call.sizing.sizes(ops.sum(counts))
    if output_size is not None:
        message = "the counts add up to {}, and output_size is {}"
        call.sizing.require(total == output_size, message, total, output_size)
        total = output_size
    return search_sorted(ops.cumsum(counts, 0), _positions(call, total), right=True)


@converts("bincount")
def _bincount(call: Call, x: Value, weights: Value | None = None, least: Dim = 0) -> Any:
    x = call.tensor(x, INT64)
    [largest] = call.sizing.sizes(ops.maximum(ops.max(x), -1) + 1)
    added = call.tensor(weights) if weights else ops.broadcast_to(call.tensor(1), x.shape)
    zeros = _filled(call, (call.sizing.size(larger(largest, least)),), 0, added)
    return ops.scatter_elements(zeros, x, added, 0, "add", from_end=False)


def _unique(call: Call, x: Value, axis: int | None, sorts: bool) -> Any:
    """The first of each run of equal slices, the run of each slice, and the runs' lengths."""
    shape = x.shape if axis is None else (x.shape[axis],)
    x, axis = (ops.reshape(x, (-1,)), 0) if axis is None else (x, normal_axis(axis, x.ndim))
    others, count = replaced(range(x.ndim), axis), x.shape[axis]
    rows = ops.reshape(ops.transpose(x, [axis, *others]), (count, product(replaced(x.shape, axis))))
    places = _positions(call, count)
    order = ops.top_k(unique_rows(rows)[1], count, largest=False)[1] if sorts else places
    before = ops.gather(order, ops.maximum(places - 1, 0))
    changes = call.tensor(ops.not_equal(ops.gather(rows, order), ops.gather(rows, before)), INT64)
    is_first = ops.minimum(ops.where(ops.equal(places, 0), 1, ops.sum(changes, 1)), 1)
    firsts = ops.gather(order, ops.reshape(call.sizing.nonzero(is_first), (-1,)))
    runs = ops.scatter_elements(places, order, ops.cumsum(is_first, 0) - 1, 0)
    zeros, ones = _filled(call, firsts.shape, 0, runs), _filled(call, runs.shape, 1, runs)
    lengths = ops.scatter_elements(zeros, runs, ones, 0, "add")
    return ops.gather(x, firsts, axis), ops.reshape(runs, shape), lengths


def _asked(call: Call, results: Any, inverse: bool = False, counts: bool = False) -> Any:
    """What is not asked for is empty."""
    empty = _positions(call, 0)
    return results[0], results[1] if inverse else empty, results[2] if counts else empty


@converts("_unique2")
def _unique_elements(call: Call, x: Value, _sorted: bool = True, *flags: bool) -> Any:
    return _asked(call, _unique(call, x, None, True), *flags)


@converts("unique_dim")
def _unique_slices(call: Call, x: Value, axis: int, *_: bool) -> Any:
    return _unique(call, x, axis, True)


@converts("unique_consecutive")
def _runs(
    call: Call, x: Value, inverse: bool = False, counts: bool = False, axis: int | None = None
) -> Any:
    results = _unique(call, x, axis, False)
    return _asked(call, results, inverse, counts) if axis is None else results


def _reduce_into(call: Call, x: Value, owners: Value, count: Dim, how: str, start: float) -> Any:
    """The slices of `x` along the last axis of `owners`, joined in the places that those name. The
    place `count` drops them. Also gives how many each place took."""
    axis = owners.ndim - 1
    owners = ops.reshape(owners, (*owners.shape, *[1] * (x.ndim - owners.ndim)))

    def joined(values: Value, reduction: str, first: float) -> Any:
        result = _filled(call, replaced(values.shape, axis, count + 1), first, values)
        places = ops.broadcast_to(owners, values.shape)
        return ops.narrow(
            ops.scatter_elements(result, places, values, axis, reduction), axis, 0, count
        )

    return joined(x, how, start), joined(_filled(call, owners.shape, 1, x), "add", 0)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    call: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    _scales_gradients: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    weights: Value | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    rows, count = widened(ops.gather(table, indices, from_end=False)), offsets.shape[0]
    rows = rows * ops.reshape(widened(weights), (-1, 1)) if weights else rows
    count, places = count - has_last_offset, _positions(call, indices.shape[0])
    bags = search_sorted(call.tensor(offsets, INT64), places, right=True) - 1
    bags = ops.where(ops.equal(indices, padding), call.tensor(count, INT64), bags)
    how = ("max", -math.inf) if mode == 2 else ("add", 0)
    joined, sizes = _reduce_into(call, rows, bags, count, *how)
    joined = ops.where(ops.equal(sizes, 0), 0, joined / sizes if mode == 1 else joined)
    return joined, None, None, None


_SEGMENTS = {"sum": ("add", 0.0), "mean": ("add", 0.0), "prod": ("mul", 1.0)}
_SEGMENTS |= {"max": ("max", -math.inf), "min": ("min", math.inf)}


@converts("segment_reduce")
def _segment_reduce(
    call: Call, x: Value, reduction: str, *, initial: float | None = None, **given: Any
) -> Any:
    if lengths := given.get("lengths"):
        ends = ops.cumsum(call.tensor(lengths, INT64), -1)
        offsets = ops.pad(ends, [(0, 0)] * (ends.ndim - 1) + [(1, 0)])
    else:
        offsets = call.tensor(given["offsets"], INT64)
    shape, count = x.shape[: offsets.ndim], offsets.shape[-1] - 1
    places = ops.broadcast_to(_positions(call, shape[-1]), shape)
    owners = ops.remainder(search_sorted(offsets, places, True) - 1, call.tensor(count + 1, INT64))
    how, start = _SEGMENTS[reduction]
    start = start if initial is None else initial
    joined, sizes = _reduce_into(call, widened(x), owners, count, how, start)
    if reduction != "mean":
        return joined
    return joined / (sizes if initial is None else ops.maximum(sizes, 1))
