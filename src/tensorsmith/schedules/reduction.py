"""Reductions that are no contractions: pools, depthwise convolutions, and sums over axes.

Vectors run along whichever axis is contiguous in memory. If that is an output axis, neighbouring
results are accumulated side by side. If it is reduced, each lane keeps a partial result.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorsmith.ir.expr import Axis
from tensorsmith.ir.simplify import Simplifier
from tensorsmith.lang.stage import Stage
from tensorsmith.schedules.dataflow import Dataflow, is_padding, is_rectangular, is_unit
from tensorsmith.schedules.elementwise import source_order
from tensorsmith.schedules.loops import (
    distribute,
    epilogue,
    gather,
    in_registers,
    split_if_any,
    unroll_reduction,
)
from tensorsmith.schedules.machine import Machine, volume

_ACCUMULATORS = 4
_WINDOW_POSITIONS = 7
_WIDEST_WINDOW = 7


def schedule_reduction(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    if stage.op.reduction is None:
        return []
    if (axis := contiguous_reduction(flow, stage, machine)) is not None:
        work = volume([*stage.op.axis, *stage.op.reduce_axis]) // 4
        outer = distribute(stage, stage.op.axis, work)
        reduce_in_lanes(stage, axis, machine, (stage, outer[-1]) if outer else stage.site)
        return [stage]
    if not stage.op.axis or not is_rectangular(stage.op):
        distribute(stage, stage.op.axis, volume(stage.op.axis))
        return [stage]
    if (reach := _window_reach(flow, stage)) is not None:
        return _schedule_window(flow, stage, machine, reach)
    total, store, parts = epilogue(flow, stage)
    *others, lanes = source_order(flow, total)
    row = gather(store, [parts[axis] for axis in (*others, lanes)])[-1]
    _, tile = split_if_any(store, row, _ACCUMULATORS * machine.lanes(total.op.outputs[0].dtype))
    _host(store, total, tile)
    total.reorder_storage(*others, lanes)
    total.reorder(*others, *total.op.reduce_axis, lanes)
    total.vectorize(lanes)
    unroll_reduction(total, machine)
    return [total, store]


def _host(store: Stage, total: Stage, tile: list[Axis]) -> None:
    """Compute `total` for each `tile`, which is the innermost loops of `store`."""
    work = volume([*total.op.axis, *total.op.reduce_axis]) // 4
    if outer := distribute(store, store.leaves[: len(store.leaves) - len(tile)], work):
        total.compute_at(store, outer[-1])
    for axis in tile[:-1]:
        store.unroll(axis)
    for axis in tile[-1:]:
        store.vectorize(axis)


def _window_reach(flow: Dataflow, stage: Stage) -> Callable[[int], int] | None:
    """If a small window slides along the axis next to the contiguous one, a function that gives
    how many inputs some neighbouring positions span."""
    *others, _ = source_order(flow, stage)
    if not others or not stage.op.reduce_axis:
        return None
    tap = stage.op.reduce_axis[-1]
    if not isinstance(tap.extent, int) or not 1 < tap.extent <= _WIDEST_WINDOW:
        return None
    for index in (index for load in flow.op(stage).loads for index in load.indices):
        terms = Simplifier().polynomial(index).terms
        if (stride := terms.get((others[-1],))) and (dilation := terms.get((tap,))):
            extra = (tap.extent - 1) * abs(dilation) + 1
            return lambda positions: (positions - 1) * abs(stride) + extra
    return None


def _schedule_window(
    flow: Dataflow, stage: Stage, machine: Machine, reach: Callable[[int], int]
) -> list[Stage]:
    """One vector of channels for several neighbouring positions, which share taps and inputs."""
    sources = {flow.producer(load) for load in flow.op(stage).loads}
    total, store, parts = epilogue(flow, stage)
    *others, position, lanes = source_order(flow, total)
    *_, positions, channels = gather(store, [parts[axis] for axis in (*others, position, lanes)])
    registers = machine.processor.registers - 1
    fitting = [n for n in range(1, _WINDOW_POSITIONS + 1) if n == 1 or n + reach(n) <= registers]
    count = min(fitting, key=lambda n: -(-volume([position]) // n) * (reach(n) + n + 4))
    groups, neighbours = split_if_any(
        store, positions, machine.choices.pick("window positions", count, fitting)
    )
    vectors, tile = split_if_any(store, channels, machine.lanes(total.op.outputs[0].dtype))
    store.reorder(*groups, *vectors, *neighbours, *tile)
    _host(store, total, [*neighbours, *tile])
    *rows, tap = total.op.reduce_axis
    total.reorder_storage(*others, position, lanes)
    total.reorder(*others, *rows, tap, position, lanes)
    for axis in (tap, position):
        total.unroll(axis)
    total.vectorize(lanes)
    taken = [total, store]
    for source in filter(None, sources):
        private = source not in flow.scheduled and flow.sole_reader(source) is total
        if private and is_padding(flow.op(source)) and total.site and reach(count) <= registers:
            # The padded copy is of one row of the tile's inputs, and lives in registers.
            source.compute_at(*((total, rows[-1]) if rows else total.site))
            in_registers(source)
            taken.append(source)
    return taken


def contiguous_reduction(flow: Dataflow, stage: Stage, machine: Machine) -> Axis | None:
    """The reduction axis to lay vectors along, if that beats laying them along an output axis."""
    op = flow.op(stage)
    axes = {axis for axis in (*op.axis, *op.reduce_axis) if not is_unit(axis)}
    load = max(op.loads, key=lambda load: volume(axes & load.variables), default=None)
    if (
        load is None
        or not is_rectangular(op)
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
    if site:
        for partial in reversed(partials):
            partial.compute_at(*site)
