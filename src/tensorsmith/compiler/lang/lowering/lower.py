"""The two steps of lowering: a schedule to loops, and loops to the form that is printed as C."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, ScheduleError
from tensorsmith.compiler.ir.expr import Axis, Expr, Var
from tensorsmith.compiler.ir.program import Kernel
from tensorsmith.compiler.ir.simplify import given_tensors
from tensorsmith.compiler.ir.simplify_loops import simplify_loops
from tensorsmith.compiler.ir.stmt import Check, block, verbatim
from tensorsmith.compiler.ir.traverse import captures, free_variables
from tensorsmith.compiler.ir.verify import verify
from tensorsmith.compiler.lang.lowering.nest import build_nest
from tensorsmith.compiler.lang.lowering.passes import (
    expand_powers,
    flatten,
    hoist_divisions,
    truncate_divisions,
)
from tensorsmith.compiler.lang.lowering.placement import Placement
from tensorsmith.compiler.lang.lowering.prefetch import spread_prefetches
from tensorsmith.compiler.lang.lowering.vectorize import vectorize
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.schedule import Schedule


def lower(schedule: Schedule, arguments: Sequence[Tensor | Var], name: str) -> Kernel:
    """The loops of `schedule`. The kernel takes `arguments`, then every other size that it uses."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    _check_arguments(schedule, arguments)
    inner = [t for stage in schedule.stages for t in stage.op.outputs if t not in tensors]
    given = given_tensors(tensors)
    sizes = [(verbatim(t.name), size) for t in inner for size in t.shape if isinstance(size, Expr)]
    sane = [
        Check(size >= 0, "ValueError", f"{tensor} would have the negative size {{}}", (size,))
        for tensor, size in sizes
    ]
    simplify = given.assuming(*(check.condition for check in sane))
    placement = Placement(schedule, tensors, simplify)
    nest, not_for_gpus = build_nest(placement, simplify)
    body = simplify_loops(block(*sane, *placement.checks, nest), given)
    used = free_variables([*captures(body)[1], *(size for t in tensors for size in t.shape)])
    others = [var for var in used if var not in set(arguments)]
    outputs = tuple(tensor for tensor in tensors if not tensor.op.is_placeholder)
    return Kernel(name, (*arguments, *others), outputs, body, not_for_gpus=not_for_gpus)


def specialise(kernel: Kernel, vector_bytes: int) -> Kernel:
    """`kernel` with flat buffers, explicit vectors and its unrolled loops written out."""
    simplify = given_tensors(kernel.parameters)
    body = spread_prefetches(flatten(kernel.body, simplify))
    body = vectorize(expand_powers(body), vector_bytes, simplify)
    # What follows only copies and renames, and leaves many times as much to look at.
    verify(replace(kernel, body=body))
    body = simplify_loops(body, simplify, unroll=True)
    return replace(kernel, body=hoist_divisions(truncate_divisions(body, simplify)))


def _check_arguments(schedule: Schedule, arguments: Sequence[Tensor | Var]) -> None:
    for argument in arguments:
        if not isinstance(argument, Tensor | Var) or isinstance(argument, Axis):
            raise ArgumentTypeError(f"an argument must be a tensor or a te.var, got {argument!r}")
    given = set(arguments)
    if len(given) < len(arguments):
        raise ArgumentError("an argument is listed twice")
    for stage in schedule.stages:
        for tensor in stage.op.outputs:
            if tensor not in given and stage.op.is_placeholder:
                raise ArgumentError(f"the input {tensor.name} is missing from the arguments")
        if stage in schedule.results and given.isdisjoint(stage.op.outputs):
            raise ArgumentError(f"the output {stage.op.name} is missing from the arguments")
    for argument in arguments:
        if isinstance(argument, Tensor) and not argument.op.is_placeholder:
            stage = schedule[argument]
            if stage.inlined or stage.site:
                raise ScheduleError(
                    f"{argument.name} is an argument, so it must be stored whole, "
                    "but it is inlined or computed inside another stage"
                )
