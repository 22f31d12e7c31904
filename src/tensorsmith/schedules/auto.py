"""The default schedule of any tensor expression."""

from __future__ import annotations

from typing import Any

from tensorsmith.lang.schedule import Schedule, create_schedule
from tensorsmith.schedules.contraction import schedule_contraction
from tensorsmith.schedules.dataflow import Dataflow
from tensorsmith.schedules.elementwise import schedule_elementwise, source_order
from tensorsmith.schedules.gpu.auto import gpu_schedule
from tensorsmith.schedules.integer_products import schedule_integer_product
from tensorsmith.schedules.machine import Machine
from tensorsmith.schedules.reduction import schedule_reduction
from tensorsmith.schedules.rows import schedule_rows
from tensorsmith.schedules.transformed import schedule_transformed
from tensorsmith.schedules.windows import schedule_chained_window, schedule_window
from tensorsmith.target import Target, as_target

# From the most specific to the most general. A rule gives the stages that it has scheduled.
_RULES = (
    schedule_integer_product,
    schedule_transformed,
    schedule_chained_window,
    schedule_contraction,
    schedule_rows,
    schedule_window,
    schedule_reduction,
    schedule_elementwise,
)


def auto_schedule(ops: Any, target: str | Target = "cpu") -> Schedule:
    """A fast schedule for one or more outputs, by the rules that models are compiled with."""
    target = as_target(target)
    if target.gpu:
        return gpu_schedule(ops, target.gpu)
    return schedule_for(ops, Machine(target.processor))


def schedule_for(ops: Any, machine: Machine) -> Schedule:
    schedule = create_schedule(ops)
    flow = Dataflow(schedule)
    for stage in flow.stages:
        if stage.op.reduction is None and flow.is_movable(stage):
            flow.store_as(stage, source_order(flow, stage))
    for rule in _RULES:
        for stage in reversed(flow.stages):
            if stage not in flow.scheduled:
                flow.scheduled.update(rule(flow, stage, machine))
    return schedule
