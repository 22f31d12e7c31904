"""Reading and writing at indices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.dtype import BOOL, INT64, UINT8
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import product, same_size
from tensorsmith.compiler.ops import indexing, logic, pointwise, reductions, scans
from tensorsmith.compiler.ops.broadcasting import broadcast_shape
from tensorsmith.compiler.ops.expect import require_shape
from tensorsmith.compiler.ops.movement import broadcast_to, reshape, stack, transpose
from tensorsmith.compiler.ops.slicing import from_front, narrow, take_one
from tensorsmith.compiler.ops.validate import normal_axis, replaced
from tensorsmith.frontends.torch.call import Call, Operand, converts
from tensorsmith.frontends.torch.converters.arithmetic import times
from tensorsmith.frontends.torch.converters.views_and_factories import cut, join

Indices = Sequence[Value | None]
_REDUCTIONS = {"sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


def _at_least_vector(x: Value) -> Any:
    return x if x.ndim else reshape(x, (1,))


@converts("embedding")
def _embedding(call: Call, table: Value, indices: Value, *_: Any) -> Any:
    return indexing.gather(table, indices, from_end=False)


@converts("index_select")
def _index_select(call: Call, x: Value, axis: int, indices: Value) -> Any:
    found = indexing.gather(_at_least_vector(x), _at_least_vector(indices), axis, from_end=False)
    return found if x.ndim else reshape(found, ())


@converts("gather")
def _gather(call: Call, x: Value, axis: int, indices: Value, **_: Any) -> Any:
    found = indexing.gather_elements(
        _at_least_vector(x), _at_least_vector(indices), axis, from_end=False
    )
    return found if indices.ndim else reshape(found, ())


@converts("one_hot")
def _one_hot(call: Call, labels: Value, count: Dim = -1) -> Any:
    if same_size(count, -1):
        [largest] = call.sizing.sizes(reductions.max(labels))
        count = largest + 1
    classes = call.sizing.arange(0, count, 1, INT64)
    labels = indexing.within(labels, 0, classes.shape[0] - 1, "a class")
    return logic.equal(reshape(labels, (*labels.shape, 1)), classes)


@converts("nonzero")
def _nonzero(call: Call, x: Value) -> Any:
    return transpose(call.sizing.nonzero(x))


def _by_axis(call: Call, x: Value, indices: Indices) -> dict[int, Value]:
    """The integer indices of each indexed axis. A mask stands for one set for each of its axes."""
    found: list[Value | None] = []
    for index in indices:
        if index is None or index.dtype not in (BOOL, UINT8):
            found.append(index)
            continue
        for size, whole in zip(index.shape, x.shape[len(found) :], strict=False):
            call.sizing.require(size == whole, "a mask of size {} cannot index {}", size, whole)
        rows = call.sizing.nonzero(index)
        found += [take_one(rows, axis) for axis in range(index.ndim)]
    return {axis: index for axis, index in enumerate(found) if index is not None}


@dataclass(frozen=True)
class _Selection:
    """NumPy's advanced indexing, as `gather_nd` with `tuples` of the input transposed by `order`.

    That gives `shape`, and transposing it by `placement` gives the result.
    """

    order: list[int]
    tuples: Value
    shape: tuple[Dim, ...]
    placement: list[int]

    @staticmethod
    def of(call: Call, x: Value, by_axis: dict[int, Value]) -> _Selection:
        others = [axis for axis in range(x.ndim) if axis not in by_axis]
        common = broadcast_shape(*(index.shape for index in by_axis.values()))
        columns = [broadcast_to(call.tensor(index, INT64), common) for index in by_axis.values()]
        # The axes of the indices replace those that they index if these are neighbours.
        are_neighbours = max(by_axis) - min(by_axis) < len(by_axis)
        place = min(by_axis) if are_neighbours else 0
        kept = list(range(len(common), len(common) + len(others)))
        return _Selection(
            [*by_axis, *others],
            stack(columns, -1),
            (*common, *(x.shape[axis] for axis in others)),
            [*kept[:place], *range(len(common)), *kept[place:]],
        )


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@converts("index.Tensor", "_unsafe_index.Tensor")
def _index(call: Call, x: Value, indices: Indices) -> Any:
    by_axis = _by_axis(call, x, indices)
    if len(by_axis) == 1:
        [(axis, index)] = by_axis.items()
        return indexing.gather(x, index, axis)
    selection = _Selection.of(call, x, by_axis)
    found = indexing.gather_nd(transpose(x, selection.order), selection.tuples)
    return transpose(found, selection.placement)


@converts("masked_select")
def _masked_select(call: Call, x: Value, mask: Value) -> Any:
    shape = broadcast_shape(x.shape, mask.shape)
    x, mask = (reshape(broadcast_to(one, shape), (-1,)) for one in (x, mask))
    return _index(call, x, [mask])


@converts("index_put")
def _index_put(
    call: Call, x: Value, indices: Indices, values: Value, accumulate: bool = False
) -> Any:
    values, mask = call.tensor(values), indices[0]
    if len(indices) == 1 and mask and mask.dtype is BOOL and not values.ndim and not accumulate:
        return logic.where(reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), values, x)
    selection = _Selection.of(call, x, _by_axis(call, x, indices))
    shape = [selection.shape[axis] for axis in selection.placement]
    if values.ndim > len(shape):
        values = reshape(values, values.shape[values.ndim - len(shape) :])
    updates = transpose(broadcast_to(values, shape), _inverse(selection.placement))
    reduction = "add" if accumulate else "none"
    return indexing.scatter_in_order(x, selection.order, selection.tuples, updates, reduction)


@converts("index_copy")
def _index_copy(
    call: Call, x: Value, axis: int, indices: Value, source: Value, accumulate: bool = False
) -> Any:
    rows, source = _at_least_vector(x), _at_least_vector(source)
    axis = normal_axis(axis, rows.ndim)
    indices = indexing.within(_at_least_vector(indices), 0, rows.shape[axis] - 1, "an index")
    require_shape(source, replaced(rows.shape, axis, *indices.shape), "the source")
    return reshape(_index_put(call, rows, [*[None] * axis, indices], source, accumulate), x.shape)


@converts("index_add")
def _index_add(
    call: Call, x: Value, axis: int, indices: Value, source: Value, *, alpha: Operand = 1
) -> Any:
    return _index_copy(call, x, axis, indices, times(call, source, alpha), accumulate=True)


@converts("index_fill.int_Scalar", "index_fill.int_Tensor")
def _index_fill(call: Call, x: Value, axis: int, indices: Value, value: Operand) -> Any:
    """PyTorch would make an `index_copy` of it, which takes no negative indices."""
    rows = _at_least_vector(x)
    places = [*[None] * normal_axis(axis, rows.ndim), _at_least_vector(indices)]
    return reshape(_index_put(call, rows, places, call.tensor(call.fitting(value))), x.shape)


@converts("max_unpool2d", "max_unpool3d")
def _max_unpool(call: Call, x: Value, indices: Value, sizes: Sequence[Dim], *_: Any) -> Any:
    planes, sizes = x.shape[: -len(sizes)], call.shape(sizes)
    flat = (*planes, product(x.shape[len(planes) :]))
    zeros = broadcast_to(call.tensor(0), (*planes, product(sizes)))
    filled = _scatter(call, zeros, -1, reshape(indices, flat), reshape(x, flat))
    return reshape(filled, (*planes, *sizes))


@converts("slice_scatter")
def _slice_scatter(
    call: Call,
    x: Value,
    source: Value,
    axis: int = 0,
    start: Dim | None = None,
    stop: Dim | None = None,
    step: Dim = 1,
) -> Any:
    axis = normal_axis(axis, x.ndim)
    if same_size(source.shape[axis], x.shape[axis]):
        return source
    # A scatter can change state where it lies.
    if not same_size(step, 1) or (x.producer is None and x.name in call.graph.state):
        positions = cut(call, call.sizing.arange(0, x.shape[axis], 1, INT64), 0, start, stop, step)
        return _index_put(call, x, [*[None] * axis, positions], source)
    before = cut(call, x, axis, 0, 0 if start is None else start)
    end = before.shape[axis] + source.shape[axis]
    after = narrow(x, axis, end, call.sizing.size(x.shape[axis] - end))
    return join(call, [before, source, after], axis)


@converts("select_scatter")
def _select_scatter(call: Call, x: Value, source: Value, axis: int, index: Dim) -> Any:
    row = reshape(source, replaced(x.shape, normal_axis(axis, x.ndim), 1))
    return _slice_scatter(call, x, row, axis, from_front(as_index(index), x.shape[axis]))


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def _scatter(
    call: Call, x: Value, axis: int, indices: Value, source: Operand, *, reduce: str = "none"
) -> Any:
    updates, indices = call.tensor(call.fitting(source)), _at_least_vector(indices)
    # The source may be larger than the indices.
    for at in range(updates.ndim):
        updates = narrow(updates, at, 0, indices.shape[at])
    updates = broadcast_to(updates, indices.shape)
    how = _REDUCTIONS.get(reduce, reduce)
    result = indexing.scatter_elements(
        _at_least_vector(x), indices, updates, axis, how, from_end=False
    )
    return result if x.ndim else reshape(result, ())


@converts("scatter_add")
def _scatter_add(call: Call, x: Value, axis: int, indices: Value, source: Value) -> Any:
    return _scatter(call, x, axis, indices, source, reduce="sum")


@converts("scatter_reduce.two")
def _scatter_reduce(
    call: Call,
    x: Value,
    axis: int,
    indices: Value,
    source: Value,
    reduce: str,
    *,
    include_self: bool = True,
) -> Any:
    if include_self:
        return _scatter(call, x, axis, indices, source, reduce=reduce)
    lowest, highest = x.dtype.limits
    identity = {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0)
    cleared = _scatter(call, x, axis, indices, identity)
    if reduce != "mean":
        return _scatter(call, cleared, axis, indices, source, reduce=reduce)
    zeros = broadcast_to(call.tensor(0), x.shape)
    counts = pointwise.maximum(_scatter(call, zeros, axis, indices, 1, reduce="sum"), 1)
    divide = pointwise.divide if x.dtype.is_float else pointwise.floor_divide
    return divide(_scatter_add(call, cleared, axis, indices, source), counts)


@converts("masked_scatter")
def _masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Any:
    mask = broadcast_to(mask, broadcast_shape(x.shape, mask.shape))
    flags = reshape(call.tensor(mask, INT64), (-1,))
    positions = reshape(scans.cumsum(flags, 0, exclusive=True) * flags, mask.shape)
    return logic.where(mask, indexing.gather(reshape(source, (-1,)), positions), x)
