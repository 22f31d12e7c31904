"""Factors a reduction into partial results and a second reduction that merges them."""

from __future__ import annotations

from tensorsmith.compiler.ir.build import select
from tensorsmith.compiler.ir.expr import Axis, Expr, Reduce, Var
from tensorsmith.compiler.ir.simplify import simplify
from tensorsmith.compiler.ir.traverse import substituter
from tensorsmith.compiler.lang.define import compute_op, new_axis
from tensorsmith.compiler.lang.operations import ComputeOp
from tensorsmith.compiler.lang.relations import positions
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.lang.sums import widened
from tensorsmith.compiler.lang.transform import rebind


def partial_results(stage: Stage, factored: Axis, position: int) -> ComputeOp:
    """The reduction of `stage` over all its loops but `factored`, which becomes an output axis."""
    reduction = widened(stage.op.reduction)
    assert isinstance(reduction, Reduce)
    loops = [leaf for leaf in stage.leaves if leaf.is_reduction]
    steps = {loop: new_axis(loop.name, loop.extent, is_reduction=True) for loop in loops}
    steps[factored] = new_axis(factored.name, factored.extent)
    offsets, inside = positions(stage.relations, steps)
    values: dict[Var, Expr] = {k: simplify(k.first + offsets[k]) for k in reduction.axes}
    sources = tuple(
        select(simplify(inside), source, identity)
        for source, identity in zip(
            map(substituter(values), reduction.sources), reduction.reducer.identities, strict=True
        )
    )
    remaining = tuple(steps[loop] for loop in loops if loop is not factored)
    body = [Reduce(reduction.reducer, sources, remaining, at) for at in range(len(sources))]
    axes = [new_axis(axis.name, axis.extent) for axis in stage.op.axis]
    moved = rebind(body, dict(zip(stage.op.axis, axes, strict=True)))
    axes.insert(position, steps[factored])
    return compute_op(f"{stage.op.name}.rf", tuple(axes), moved)


def merging(op: ComputeOp, partial: ComputeOp, position: int) -> tuple[Expr, ...]:
    """The body that gives the values of `op` from its `partial` results."""
    factored = partial.axis[position]
    part = new_axis(f"{factored.name}.v", factored.extent, is_reduction=True)
    index = (*op.axis[:position], part, *op.axis[position:])
    sources = tuple(tensor[index] for tensor in partial.outputs)
    assert partial.reducer
    return tuple(Reduce(partial.reducer, sources, (part,), at) for at in range(len(sources)))
