"""Stages that work row by row, such as softmax and the normalisations, in one launch.

A team of threads reduces its row to each statistic in turn, and then writes it. What lies between
the statistics is computed again in each pass, from a row that is in the cache by then.
"""

from __future__ import annotations

from tensorsmith.ir.expr import Binary, Dim
from tensorsmith.ir.sizes import product, same_size
from tensorsmith.ir.traverse import walk
from tensorsmith.lang.stage import Stage
from tensorsmith.schedules.dataflow import Dataflow, is_rectangular, is_unit
from tensorsmith.schedules.elementwise import memory_order
from tensorsmith.schedules.gpu.grid import PROCESSORS, innermost, typical
from tensorsmith.schedules.gpu.reduction import extents, reduce_at
from tensorsmith.schedules.gpu.team import Team
from tensorsmith.target import Gpu

# A few rows that are longer than this are better spread over many blocks, in several launches.
_LONGEST_ROW = 1 << 16


def schedule_rows(flow: Dataflow, stage: Stage, gpu: Gpu) -> list[Stage]:
    """Schedule `stage` and the reductions that it broadcasts, if each has one result to a row."""
    if stage.op.reduction is not None:
        return []
    stored = [other for other in flow.stages if _must_round_alike(flow, other)]
    members, shared = flow.row_chain(stage, stage.op.axis, stored)
    axes = memory_order(flow, stage)
    rows = [axis for axis in axes if axis in shared or is_unit(axis)]
    within = [axis for axis in axes if axis not in set(rows)]
    statistics = [member for member in members if member.op.reduce_axis]
    count = product(axis.extent for axis in rows)
    if not (rows and within and statistics) or not all(_fits(flow, m, count) for m in members):
        return []
    results, steps = extents(statistics[0])
    if results < PROCESSORS and typical(within, 1) > _LONGEST_ROW:
        return []
    for member in members:
        if member not in statistics:
            flow.inline(member)
    steps = max(steps, typical(within, 1))
    team = Team.choose(results, steps, gpu.warp, adjacent=axes[-1] not in shared)
    loop = team.assign(stage, rows)
    innermost(stage, within)
    team.share(stage, within)
    for member in statistics:
        reduce_at(flow, member, team, stage, loop)
    return [stage, *members]


def _must_round_alike(flow: Dataflow, stage: Stage) -> bool:
    """Whether an extreme is taken of `stage`, which multiplies. Computed again, the product could
    fuse with the subtraction of that extreme, and leave its rounding error in place of zero."""
    reductions = (reader.op.reduction for reader in flow.readers(stage))
    return any(one is not None and one.reducer.name != "sum" for one in reductions) and any(
        isinstance(x, Binary) and x.op == "*" and x.dtype.is_float
        for x in walk(*flow.op(stage).body)
    )


def _fits(flow: Dataflow, member: Stage, rows: Dim) -> bool:
    """Whether `member` is a statistic of the row, or else can be inlined without being repeated."""
    if member.op.reduction is not None:
        return is_rectangular(member.op) and same_size(product(member.op.outputs[0].shape), rows)
    readers = flow.readers(member)
    return all(len({load.indices for load in flow.reads(r, member)}) == 1 for r in readers)
