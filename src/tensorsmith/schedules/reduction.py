"""Reductions that are no contractions: pools, depthwise convolutions, and sums over axes.

Vectors run along whichever axis is contiguous in memory. If that is an output axis, neighbouring
results are accumulated side by side. If it is reduced, each lane keeps a partial result.
"""

from __future__ import annotations

from tensorsmith.ir.expr import Axis
from tensorsmith.lang.stage import Stage
from tensorsmith.schedules.dataflow import Dataflow, is_padding, is_unit
from tensorsmith.schedules.elementwise import in_vectors, source_order
from tensorsmith.schedules.loops import distribute, epilogue, gather, split_if_any, unroll_reduction
from tensorsmith.schedules.machine import Machine, volume

_ACCUMULATORS = 4
# A window's tile is this many positions by two vectors, which shares weights and overlapping inputs.
_WINDOW_POSITIONS = 4
_WINDOW_TASKS = 32


def schedule_reduction(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    if stage.op.reduction is None:
        return []
    if (axis := contiguous_reduction(flow, stage, machine)) is not None:
        work = volume([*stage.op.axis, *stage.op.reduce_axis]) // 4
        outer = distribute(stage, stage.op.axis, work)
        reduce_in_lanes(stage, axis, machine, (stage, outer[-1]) if outer else stage.site)
        return [stage]
    if not stage.op.axis:
        return [stage]
    padded = [p for p in map(flow.producer, flow.op(stage).loads) if p and is_padding(flow.op(p))]
    total, store, parts = epilogue(flow, stage)
    *others, lanes = source_order(flow, total)
    *loops, row = gather(store, [parts[axis] for axis in (*others, lanes)])
    positions = [loop for loop in loops if loop is not None]
    slides = bool(positions) and _slides(flow, total, others[-1])
    vector = machine.lanes(total.op.outputs[0].dtype)
    pieces, tile = split_if_any(store, row, vector * (2 if slides else _ACCUMULATORS))
    neighbours: list[Axis] = []
    if slides:
        count = machine.choices.pick("window positions", _WINDOW_POSITIONS, (1, 2, 3, 5))
        groups, neighbours = split_if_any(store, positions[-1], count)
        store.reorder(*groups, *pieces, *neighbours, *tile)
        store.unroll(*neighbours)
        total.unroll(others[-1])
    outer = store.leaves[: len(store.leaves) - len(neighbours) - len(tile)]
    work = volume([*total.op.axis, *total.op.reduce_axis]) // 4
    taken = [total, store]
    if (
        slides
        and len(positions) > 1
        and len(set(padded)) == 1
        and _is_private(flow, padded[0], total)
    ):
        outer = _pad_by_bands(flow, padded[0], store, outer, positions[-2], work)
        taken.append(padded[0])
    else:
        outer = distribute(store, outer, work)
    if outer:
        total.compute_at(store, outer[-1])
    inner = others[len(others) - len(neighbours) :]
    total.reorder(*others[: len(others) - len(inner)], *total.op.reduce_axis, *inner, lanes)
    total.vectorize(lanes)
    unroll_reduction(total, machine)
    for axis in tile:
        store.vectorize(axis)
    return taken


def _slides(flow: Dataflow, stage: Stage, axis: Axis) -> bool:
    """Whether some index moves with both `axis` and a reduction axis, as a window's does."""
    taps = set(stage.op.reduce_axis)
    indices = (index for load in flow.op(stage).loads for index in load.indices)
    return any(axis in i.variables and not taps.isdisjoint(i.variables) for i in indices)


def _is_private(flow: Dataflow, stage: Stage, reader: Stage) -> bool:
    return stage not in flow.scheduled and flow.sole_reader(stage) is reader


def _pad_by_bands(
    flow: Dataflow, padded: Stage, store: Stage, outer: list[Axis], rows: Axis, work: int
) -> list[Axis]:
    """Pad a band of rows at a time, which is still in the cache when the windows pass over it."""
    at = [axis is rows for axis in outer].index(True)
    height = min(max(volume(outer[: at + 1]) // _WINDOW_TASKS, 2), 8)
    bands, band = store.split(rows, height)
    tasks = distribute(store, [*outer[:at], bands], work)
    padded.compute_at(store, tasks[-1])
    in_vectors(flow, padded)
    return [*tasks, band, *outer[at + 1 :]]


def contiguous_reduction(flow: Dataflow, stage: Stage, machine: Machine) -> Axis | None:
    """The reduction axis to lay vectors along, if that beats laying them along an output axis."""
    op = flow.op(stage)
    axes = {axis for axis in (*op.axis, *op.reduce_axis) if not is_unit(axis)}
    load = max(op.loads, key=lambda load: volume(axes & load.variables), default=None)
    fixed = all(
        not isinstance(v, Axis)
        for a in op.reduce_axis
        for v in (a.first + a.extent).variables | a.first.variables
    )
    if (
        load is None
        or not fixed
        or any(flow.stride(load, axis) == 1 for axis in op.axis if axis in axes)
    ):
        return None
    lanes = machine.lanes(op.outputs[0].dtype)
    return next(
        (a for a in op.reduce_axis if flow.stride(load, a) == 1 and volume([a]) >= lanes), None
    )


def reduce_in_lanes(
    stage: Stage, axis: Axis, machine: Machine, site: tuple[Stage, Axis] | None
) -> None:
    """Reduce `axis` into a few vectors, those into one, and then its lanes. All runs at `site`."""
    lanes = machine.lanes(stage.op.outputs[0].dtype)
    vectors = next(n for n in (_ACCUMULATORS, 2, 1) if n == 1 or volume([axis]) >= 2 * n * lanes)
    partials = []
    for width in dict.fromkeys([vectors * lanes, lanes]):
        _, lane = stage.split(axis, width)
        factored = stage.schedule.rfactor(stage.op.outputs, lane, factor_axis=-1)
        partial = stage.schedule[factored[0] if isinstance(factored, tuple) else factored]
        partial.reorder(*partial.op.reduce_axis, partial.op.axis[-1])
        partial.vectorize(partial.op.axis[-1])
        partial.set_scope("local")
        partials.append(partial)
        (axis,) = stage.op.reduce_axis
    for merging in (*partials[1:], stage):
        merging.unroll(merging.op.reduce_axis[-1])
    for partial in reversed(partials) if site else ():
        partial.compute_at(*site)
