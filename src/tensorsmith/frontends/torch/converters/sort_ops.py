"""Sorting, and what is read from sorted rows."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import INT64
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import product
from tensorsmith.compiler.ops import indexing, logic, pointwise, reductions
from tensorsmith.compiler.ops.movement import reshape, transpose
from tensorsmith.compiler.ops.scans import running_extreme
from tensorsmith.compiler.ops.sorting import top_k
from tensorsmith.compiler.ops.validate import normal_axes, normal_axis
from tensorsmith.frontends.torch.call import Call, converts


@converts("topk")
def _top_k(call: Call, x: Value, k: Dim, axis: int = -1, largest: bool = True, *_: Any) -> Any:
    if x.ndim == 0:
        return x, call.graph.constant(np.int64(0))
    return top_k(x, call.sizing.size(k), axis, largest)


@converts("sort.default")
def _sort(call: Call, x: Value, dim: int = -1, descending: bool = False) -> Any:
    return _top_k(call, x, x.shape[dim] if x.ndim else 1, dim, descending)


@converts("sort.stable")
def _stable_sort(call: Call, x: Value, *, stable: bool | None, **options: Any) -> Any:
    return _sort(call, x, **options)


def _running(largest: bool, call: Call, x: Value, axis: int) -> Any:
    """The index is that of the last element to reach the extreme so far."""
    rows = reshape(x, x.shape or (1,))
    axis = normal_axis(axis, rows.ndim)
    extremes = running_extreme(rows, axis, largest)
    places = call.sizing.arange(0, rows.shape[axis], 1, INT64)
    places = reshape(places, (*places.shape, *[1] * (rows.ndim - 1 - axis)))
    reaches = logic.bitwise_or(logic.equal(rows, extremes), logic.is_nan(rows))
    indices = running_extreme(logic.where(reaches, places, 0), axis)
    return reshape(extremes, x.shape), reshape(indices, x.shape)


converts("cummax")(partial(_running, True))
converts("cummin")(partial(_running, False))

_RANK_ROUNDINGS = {"higher": pointwise.ceil, "nearest": pointwise.round}


def _quantile(
    skips_nan: bool,
    call: Call,
    x: Value,
    shares: Value,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Any:
    reduced = normal_axes(dim if x.ndim else None, x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    count = product(x.shape[axis] for axis in reduced)
    rows = reshape(transpose(x, [*kept, *reduced]), (product(x.shape[at] for at in kept), count))
    ordered, _ = _sort(call, rows)
    missing = reductions.sum(call.tensor(logic.is_nan(rows)), 1, keepdims=True)
    last = call.tensor(count - 1)
    checked = indexing.within(reshape(shares, (-1,)), 0, 1, "a quantile")
    ranks = checked * pointwise.maximum(last - missing, 0)
    if not skips_nan:
        # NaN is sorted last.
        ranks = logic.where(logic.greater(missing, 0), last, ranks)

    def pick(rounding: Any) -> Any:
        return indexing.gather_elements(ordered, call.tensor(rounding(ranks), INT64), 1)

    found = pick(_RANK_ROUNDINGS.get(interpolation, pointwise.floor))
    if interpolation in ("linear", "midpoint"):
        part = ranks - pointwise.floor(ranks) if interpolation == "linear" else call.tensor(0.5)
        above = pick(pointwise.ceil)
        gap = above - found
        found = logic.where(logic.less(part, 0.5), found + part * gap, above + (part - 1) * gap)
    shape = [1 if at in reduced else n for at, n in enumerate(x.shape) if keepdim or at in kept]
    return reshape(transpose(found), (*shares.shape, *shape))


converts("quantile")(partial(_quantile, False))
converts("nanquantile")(partial(_quantile, True))
