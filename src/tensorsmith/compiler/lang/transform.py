"""Rewrites of tensor expressions that keep their values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler.ir.bounds import span_of
from tensorsmith.compiler.ir.build import all_of, as_index, select, zero
from tensorsmith.compiler.ir.expr import Axis, Checked, Expr, Load, Reduce, Var
from tensorsmith.compiler.ir.simplify import Simplifier, simplify
from tensorsmith.compiler.ir.sizes import larger, normal, round_up
from tensorsmith.compiler.ir.traverse import (
    ExprMap,
    free_variables,
    rewriter,
    substitute,
    substituter,
    walk,
)
from tensorsmith.compiler.lang.define import compute_op, new_axis
from tensorsmith.compiler.lang.operations import ComputeOp, Tensor
from tensorsmith.compiler.lang.safety import Protector


def rebind(body: Sequence[Expr], values: Mapping[Var, Expr]) -> tuple[Expr, ...]:
    """Substitute in the body of a compute, the ranges of its reduction axes included."""
    first = body[0]
    if not isinstance(first, Reduce):
        return tuple(map(substituter(values), body))
    known = dict(values)
    axes: list[Axis] = []
    for axis in first.axes:
        ends = as_index(axis.extent), axis.first
        if known.keys().isdisjoint(free_variables(ends)):
            axes.append(axis)
        else:
            moved = (normal(substitute(end, known)) for end in ends)
            axes.append(new_axis(axis.name, *moved, is_reduction=True))
            known[axis] = axes[-1]
    return _siblings(body, tuple(map(substituter(known), first.sources)), axes)


def inliner(definition: Callable[[Tensor], ComputeOp | None]) -> ExprMap:
    """A function that replaces each load of a tensor by its `definition`, where there is one."""

    def rule(expr: Expr) -> Expr:
        tensor = expr.buffer if isinstance(expr, Load) else None
        if not isinstance(tensor, Tensor) or (op := definition(tensor)) is None:
            return expr
        indices = dict[Var, Expr](zip(op.axis, expr.children, strict=True))
        return substitute(op.body[op.outputs.index(tensor)], indices)

    return rewriter(rule, enter=lambda expr: expr.reads_memory)


def rectangular(body: Sequence[Expr], axes: Sequence[Axis]) -> tuple[Expr, ...]:
    """The body of a compute over `axes`, with each reduction axis running from 0 over a range
    that is the same for all elements. The steps that this adds contribute the identity."""
    first = body[0]
    if not isinstance(first, Reduce):
        return tuple(body)
    values: dict[Var, Expr] = {}
    running, inside, widened = set[Var](axes), [], []
    for axis in first.axes:
        extent = substitute(as_index(axis.extent), values)
        span = span_of(extent, running, Simplifier())
        if span is None:
            raise UnsupportedError(f"the range of the axis {axis.name} has no bound")
        widened.append(new_axis(axis.name, larger(span.last, 0), is_reduction=True))
        values[axis] = substitute(axis.first, values) + widened[-1]
        running.add(widened[-1])
        inside.append(widened[-1] < extent)
    condition = simplify(all_of(*inside))
    sources = tuple(
        select(condition, substitute(source, values), identity)
        for source, identity in zip(first.sources, first.reducer.identities, strict=True)
    )
    return _siblings(body, sources, widened)


def padded(op: ComputeOp, axis: Axis, multiple: int) -> ComputeOp:
    """`op` with `axis` rounded up. The added elements are zero unless they are safe to compute."""
    axes = tuple(
        new_axis(a.name, round_up(a.extent, multiple if a is axis else 1)) for a in op.axis
    )
    moved = dict[Var, Expr](zip(op.axis, axes, strict=True))
    body = rebind(op.body, moved)
    first, inside = body[0], moved[axis] < axis.extent
    steps = first.sources if isinstance(first, Reduce) else body
    sizes = (size for tensor in op.input_tensors for size in tensor.shape)
    given = Simplifier().assuming(*(as_index(size) >= 0 for size in sizes))
    protect = Protector(given.assuming(all_of(*(as_index(a.extent) > 0 for a in axes))))
    checks = (expr for expr in walk(*map(protect, steps)) if isinstance(expr, Checked))
    if any(moved[axis] in check.variables for check in checks):
        steps = tuple(select(inside, step, zero(step.dtype)) for step in steps)
    body = _siblings(body, steps, first.axes) if isinstance(first, Reduce) else steps
    return compute_op(f"{op.name}.padded", axes, body)


def _siblings(
    body: Sequence[Expr], sources: tuple[Expr, ...], axes: Sequence[Axis]
) -> tuple[Expr, ...]:
    reductions = [value for value in body if isinstance(value, Reduce)]
    return tuple(Reduce(r.reducer, sources, tuple(axes), r.position) for r in reductions)
