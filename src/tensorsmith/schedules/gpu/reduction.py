"""Reductions that are no contractions: pools, depthwise convolutions, and sums over axes.

Each result has a thread if there are many, and a team of threads if they are few or if that reads
memory in order. Results too few to occupy the device that way are made from partial ones.
"""

from __future__ import annotations

from tensorsmith.ir.expr import Axis
from tensorsmith.lang.stage import Stage
from tensorsmith.schedules.dataflow import Dataflow, is_rectangular
from tensorsmith.schedules.elementwise import memory_order, source_order
from tensorsmith.schedules.gpu.access import by_stride, sole_visitor
from tensorsmith.schedules.gpu.grid import ENOUGH_THREADS, THREAD_X, merge, power_of_two, typical
from tensorsmith.schedules.gpu.team import Team
from tensorsmith.target import Gpu

# What open sizes count as. A sum of everything is long, and other reductions have many results.
_OPEN_RESULTS = 4096
_OPEN_STEPS = 1024
_OPEN_WORK = 1 << 22
# A second launch takes about as long as this many steps of a thread.
_LONG_RUN = 64


def schedule_reduction(flow: Dataflow, stage: Stage, gpu: Gpu) -> list[Stage]:
    if stage.op.reduction is None:
        return []
    results, steps = extents(stage)
    order = by_stride(flow, stage, [*stage.op.reduce_axis, *stage.op.axis])
    adjacent = results == 1 or order[-1].is_reduction
    if not is_rectangular(stage.op):
        return _with_epilogue(flow, stage, Team.choose(results, 1, gpu.warp, adjacent=False))
    team = Team.choose(results, steps, gpu.warp, adjacent=adjacent)
    parts = min(ENOUGH_THREADS // max(results * team.size, 1), steps // (team.size * _LONG_RUN))
    if parts < 2:
        return _with_epilogue(flow, stage, team)
    parts = power_of_two(parts)
    _partial_results(flow, stage, team, parts)
    return _with_epilogue(flow, stage, Team.choose(results, parts, gpu.warp, adjacent=results == 1))


def extents(stage: Stage) -> tuple[int, int]:
    """About how many results a reduction has, and how many steps each takes."""
    results = typical(stage.op.axis, _OPEN_RESULTS)
    return results, typical(stage.op.reduce_axis, max(_OPEN_WORK // max(results, 1), _OPEN_STEPS))


def reduce_at(flow: Dataflow, stage: Stage, team: Team, host: Stage, loop: Axis) -> None:
    """Have each `team` compute the one element of `stage` that its step of `loop` reads."""
    team.share(stage, by_stride(flow, stage, stage.op.reduce_axis))
    stage.set_scope("local")
    stage.compute_at(host, loop)


def _with_epilogue(flow: Dataflow, stage: Stage, team: Team) -> list[Stage]:
    if store := sole_visitor(flow, stage):
        reduce_at(flow, stage, team, store, team.assign(store, memory_order(flow, store)))
        return [stage, store]
    _alone(flow, stage, team, source_order(flow, stage))
    return [stage]


def _alone(flow: Dataflow, stage: Stage, team: Team, results: list[Axis]) -> None:
    if results:
        total = stage.schedule[stage.schedule.cache_write(stage.op.outputs, "local")[0]]
        reduce_at(flow, total, team, stage, team.assign(stage, results))
    elif team.size > 1:
        team.share(stage, by_stride(flow, stage, stage.op.reduce_axis))
    else:
        stage.bind(stage.split(stage.leaves[0], 1)[1], THREAD_X)


def _partial_results(flow: Dataflow, stage: Stage, team: Team, parts: int) -> None:
    """Have `parts` teams take turns at the steps of each result. `stage` then merges theirs."""
    places = {axis: at for at, axis in enumerate(stage.op.axis)}
    turns, _ = stage.split(merge(stage, by_stride(flow, stage, stage.op.reduce_axis)), team.size)
    factored = stage.schedule.rfactor(stage.op.outputs, stage.split(turns, parts)[1])
    partial = stage.schedule[factored[0] if isinstance(factored, tuple) else factored]
    part, *axes = partial.op.axis
    _alone(flow, partial, team, [part, *(axes[places[a]] for a in source_order(flow, stage))])
