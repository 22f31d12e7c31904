"""The default schedule of any tensor expression."""

from __future__ import annotations

from typing import Any

from tensorsmith.lang.schedule import Schedule, create_schedule
from tensorsmith.lang.stage import Stage
from tensorsmith.schedules.contraction import schedule_contraction
from tensorsmith.schedules.dataflow import Dataflow
from tensorsmith.schedules.elementwise import schedule_elementwise, source_order
from tensorsmith.schedules.machine import Machine
from tensorsmith.schedules.reduction import schedule_reduction
from tensorsmith.schedules.transformed import schedule_transformed
from tensorsmith.target import Target, as_target

# From the most specific to the most general. A rule gives the stages that it has scheduled.
_REDUCTION_RULES = (schedule_transformed, schedule_contraction, schedule_reduction)


def auto_schedule(ops: Any, target: str | Target = "cpu") -> Schedule:
    """A fast schedule for one or more outputs, by the rules that models are compiled with."""
    schedule = create_schedule(ops)
    machine = Machine(as_target(target).processor)
    flow = Dataflow(schedule)
    for stage in flow.stages:
        if stage.op.reduction is None and flow.is_movable(stage):
            flow.store_as(stage, source_order(flow, stage))
    done: set[Stage] = set()
    for stage in flow.stages:
        for rule in _REDUCTION_RULES if stage.op.reduction is not None else ():
            if stage not in done:
                done.update(rule(flow, stage, machine))
    for stage in flow.stages:
        if stage not in done:
            schedule_elementwise(flow, stage, machine)
    return schedule
