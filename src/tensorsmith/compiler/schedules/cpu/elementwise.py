"""Stages without a reduction: vectors along the contiguous axis, threads across the others."""

from __future__ import annotations

from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.expr import Axis, Expr, Load, Var
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.traverse import rewriter, substitute
from tensorsmith.compiler.lang.operations import is_unit
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.products.plans import Inside
from tensorsmith.compiler.schedules.cpu.dataflow import Dataflow
from tensorsmith.compiler.schedules.cpu.machine import ENOUGH_TASKS, Machine, volume
from tensorsmith.compiler.schedules.cpu.shared_steps import distribute

# A row is cut into tasks of this many elements when there are too few rows.
_ROW_PIECE = 1024


def source_order(flow: Dataflow, stage: Stage) -> list[Axis]:
    """The output axes of `stage` as its largest operand stores them, the contiguous one last."""
    op = flow.op(stage)
    axes = [axis for axis in op.axis if not is_unit(axis)]
    for load in (load for load in op.loads if load.variables.issuperset(axes)):
        if all(strides := {axis: flow.stride(load, axis) for axis in axes}.values()):
            by_axis = dict(zip(axes, strides, strict=True))
            axes.sort(key=by_axis.__getitem__, reverse=True)
            break
    return [*filter(is_unit, op.axis), *axes]


def schedule_elementwise(flow: Dataflow, stage: Stage, machine: Machine) -> list[Stage]:
    axes = memory_order(flow, stage)
    if not axes:
        return [stage]
    stage.reorder(*axes)
    start = len(axes) - 1
    while start and _run_together(flow, stage, axes[start - 1], axes[start]):
        start -= 1
    outer, row = axes[:start], stage.fuse(*axes[start:])
    long = not isinstance(row.extent, int) or row.extent > _ROW_PIECE
    if long and volume(outer) < ENOUGH_TASKS:
        pieces, row = stage.split(row, _ROW_PIECE)
        outer.append(pieces)
    distribute(stage, outer, volume(axes))
    stage.vectorize(row)
    return [stage]


def in_vectors(flow: Dataflow, stage: Stage) -> None:
    """The loops of a stage that computes a small region inside another's loops."""
    if axes := memory_order(flow, stage):
        stage.reorder(*axes)
        stage.vectorize(axes[-1])


def memory_order(flow: Dataflow, stage: Stage) -> list[Axis]:
    """The output axes as they are stored, after those of size 1."""
    return sorted(stage.storage_order, key=lambda axis: not is_unit(axis))


def _run_together(flow: Dataflow, stage: Stage, outer: Axis, inner: Axis) -> bool:
    """Whether a step of `outer` does to the body just what a whole run of `inner` would."""
    if is_unit(outer):
        return True
    if isinstance(plan := stage.op.plan, Inside) and outer in set(stage.op.axis[: plan.axis]):
        return False

    def flatten(expr: Expr) -> Expr:
        return (
            Load(expr.buffer, (flow.offset(expr),))
            if isinstance(expr, Load) and not any(i.reads_memory for i in expr.indices)
            else expr
        )

    simplify = Simplifier()
    merged: dict[Var, Expr] = {outer: as_index(0), inner: outer * inner.extent + inner}
    flat = map(rewriter(flatten), flow.op(stage).body)
    return all(simplify(substitute(value, merged)) is simplify(value) for value in flat)
