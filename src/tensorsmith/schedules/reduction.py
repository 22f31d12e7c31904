"""Reductions that are no contractions, such as pools and sums over axes."""

from __future__ import annotations

from tensorsmith.lang.stage import Stage
from tensorsmith.schedules.dataflow import Dataflow
from tensorsmith.schedules.elementwise import source_order
from tensorsmith.schedules.loops import distribute, epilogue, gather, split_if_any, unroll_reduction
from tensorsmith.schedules.machine import Machine, volume

_ACCUMULATORS = 4


def schedule_reduction(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    """Neighbouring results are accumulated side by side, in vectors."""
    if not stage.op.axis:
        return [stage]
    total, store, parts = epilogue(flow, stage)
    *others, lanes = source_order(flow, total)
    *_, row = gather(store, [parts[axis] for axis in (*others, lanes)])
    width = _ACCUMULATORS * machine.lanes(total.op.outputs[0].dtype)
    _, tile = split_if_any(store, row, width)
    work = volume([*total.op.axis, *total.op.reduce_axis])
    outer = distribute(store, store.leaves[: len(store.leaves) - len(tile)], work)
    if outer:
        total.compute_at(store, outer[-1])
    total.reorder(*others, *total.op.reduce_axis, lanes)
    total.vectorize(lanes)
    unroll_reduction(total, total.op.reduce_axis)
    for axis in tile:
        store.vectorize(axis)
    return [total, store]
