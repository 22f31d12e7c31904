"""All other reductions: sums over axes, large pools and their like.

Vectors run along whichever axis is contiguous in memory. If that is an output axis, neighbouring
results are accumulated side by side. If it is reduced, each lane keeps a partial result.
"""

from __future__ import annotations

from tensorsmith.compiler.ir.expr import Axis
from tensorsmith.compiler.lang.operations import is_unit
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.schedules.cpu.dataflow import Dataflow
from tensorsmith.compiler.schedules.cpu.elementwise import source_order
from tensorsmith.compiler.schedules.cpu.machine import Machine, volume
from tensorsmith.compiler.schedules.cpu.shared_steps import (
    distribute,
    epilogue,
    gather,
    host_tiles,
    split_if_any,
    unroll_reduction,
)

_ACCUMULATORS = 4
_SCALAR_STEPS = 4


def schedule_reduction(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    if stage.op.reduction is None:
        return []
    if (axis := contiguous_reduction(flow, stage, machine)) is not None:
        work = volume([*stage.op.axis, *stage.op.reduce_axis]) // 4
        outer = distribute(stage, stage.op.axis, work)
        reduce_in_lanes(stage, axis, machine, (stage, outer[-1]) if outer else stage.site)
        return [stage]
    if not stage.op.axis or not stage.op.is_rectangular:
        distribute(stage, stage.op.axis, volume(stage.op.axis))
        return [stage]
    total, store, parts = epilogue(flow, stage)
    *others, lanes = source_order(flow, total)
    row = gather(store, [parts[axis] for axis in (*others, lanes)])[-1]
    _, tile = split_if_any(store, row, _ACCUMULATORS * machine.lanes(total.op.outputs[0].dtype))
    host_tiles(store, total, tile)
    total.reorder_storage(*others, lanes)
    total.reorder(*others, *total.op.reduce_axis, lanes)
    total.vectorize(lanes)
    unroll_reduction(total, machine)
    return [total, store]


def contiguous_reduction(flow: Dataflow, stage: Stage, machine: Machine) -> Axis | None:
    """The reduction axis to lay vectors along, if that beats laying them along an output axis."""
    op = flow.op(stage)
    axes = {axis for axis in (*op.axis, *op.reduce_axis) if not is_unit(axis)}
    load = max(op.loads, key=lambda load: volume(axes & load.variables), default=None)
    if (
        load is None
        or not op.is_rectangular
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
    """Reduce `axis` into a few vectors, then one, a short one and a scalar. All runs at `site`."""
    lanes = machine.lanes(stage.op.outputs[0].dtype)
    vectors = next(n for n in (_ACCUMULATORS, 2, 1) if n == 1 or volume([axis]) >= 2 * n * lanes)
    partials = []
    for width in dict.fromkeys([vectors * lanes, lanes, min(lanes, _SCALAR_STEPS)]):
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
