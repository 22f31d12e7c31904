"""Stages that work row by row, such as softmax and the normalisations.

Each row goes through all the stages while it is in the cache, so memory is passed over once.
"""

from __future__ import annotations

from tensorsmith.compiler.ir.expr import Axis
from tensorsmith.compiler.ir.sizes import estimate
from tensorsmith.compiler.lang.operations import Tensor, is_unit
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.schedules.cpu.dataflow import Dataflow
from tensorsmith.compiler.schedules.cpu.elementwise import in_vectors, memory_order, source_order
from tensorsmith.compiler.schedules.cpu.lane_reductions import contiguous_reduction, reduce_in_lanes
from tensorsmith.compiler.schedules.cpu.machine import Machine, volume
from tensorsmith.compiler.schedules.cpu.shared_steps import distribute, unroll_reduction

_FEWEST_ROWS = 4
_COLUMN_VECTORS = 4
_SHORT_ROW = 512
_ROWS_TO_A_GROUP = 4


def schedule_rows(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    """Schedule `stage` and the reductions that it broadcasts, if they share its outer axes."""
    if stage.op.reduction is not None:
        return []
    members, shared = flow.row_chain(stage, stage.op.axis)
    axes = memory_order(flow, stage)
    rows = [axis for axis in axes if axis in shared or is_unit(axis)]
    within = [axis for axis in axes if axis not in set(rows)]
    statistics = [m for m in members if m.op.reduce_axis and volume(m.op.axis) < volume(axes)]
    if not within or not statistics:
        return []
    work = sum(max(volume(axes), volume(m.leaves) // 2) for m in members) // 2
    if volume(rows) < _FEWEST_ROWS and volume(within) * 4 > machine.processor.l2_bytes:
        return []
    lanes = axes[-1]
    if lanes in shared:
        # The rows lie side by side in memory, so a vector takes one element from each.
        rows[-1], lanes = stage.split(
            lanes, _COLUMN_VECTORS * machine.lanes(stage.op.outputs[0].dtype)
        )
        within.append(lanes)
    stage.reorder(*rows, *within)
    stage.vectorize(lanes)
    is_short = axes[-1] not in shared and volume(within) <= _SHORT_ROW
    in_groups = is_short and volume(rows[-1:]) >= 2 * _ROWS_TO_A_GROUP
    if in_groups:
        # Each stage of a short row waits for the one before, so a few rows take each step together.
        rows[-1], _ = stage.split(rows[-1], _ROWS_TO_A_GROUP, peel=False)
    rows = distribute(stage, rows, work)
    site = (stage, rows[-1]) if rows else stage.site
    for member in members:
        if site:
            member.compute_at(*site)
        _inside_row(flow, member, machine, (member, member.op.axis[-1]) if in_groups else site)
    if rows and not stage.site and axes[-1] not in shared:
        # Only the first stage of a row reads memory, which would otherwise idle during the rest.
        for tensor in _large_inputs(flow, [stage, *members], volume(axes), machine):
            stage.prefetch(tensor, rows[-1], 1)
    return [stage, *members]


def _large_inputs(
    flow: Dataflow, stages: list[Stage], elements: int, machine: Machine
) -> list[Tensor]:
    """The arguments that are as large as the result and too large to be in the cache."""
    read = dict.fromkeys(tensor for stage in stages for tensor in flow.op(stage).input_tensors)
    whole = (t for t in read if t.op.is_placeholder and estimate(t.elements) == elements)
    return [t for t in whole if elements * t.dtype.size > machine.processor.l2_bytes]


def _inside_row(
    flow: Dataflow, stage: Stage, machine: Machine, site: tuple[Stage, Axis] | None
) -> None:
    if stage.op.reduction is None:
        in_vectors(flow, stage)
    elif (axis := contiguous_reduction(flow, stage, machine)) is not None:
        reduce_in_lanes(stage, axis, machine, site)
    elif stage.op.axis and stage.op.is_rectangular:
        *others, lanes = order = source_order(flow, stage)
        stage.reorder_storage(*order)
        stage.reorder(*others, *stage.op.reduce_axis, lanes)
        stage.vectorize(lanes)
        unroll_reduction(stage, machine)
