"""The two steps of lowering: a schedule to loops, and loops to the form that is printed as C."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorsmith.errors import ArgumentError, ArgumentTypeError, ScheduleError
from tensorsmith.ir.expr import Axis, Expr, Var
from tensorsmith.ir.program import Kernel
from tensorsmith.ir.simplify import given_tensors
from tensorsmith.ir.simplify_loops import simplify_loops
from tensorsmith.ir.stmt import Check, block, verbatim
from tensorsmith.ir.traverse import captures, free_variables
from tensorsmith.ir.verify import verify
from tensorsmith.lang.lowering.hoist import hoist_divisions
from tensorsmith.lang.lowering.nest import build_nest
from tensorsmith.lang.lowering.passes import expand_powers, flatten, truncate_divisions
from tensorsmith.lang.lowering.placement import Placement
from tensorsmith.lang.lowering.prefetch import spread_prefetches
from tensorsmith.lang.lowering.vectorize import vectorize
from tensorsmith.lang.schedule import Schedule
from tensorsmith.lang.tensor import Tensor


def lower(schedule: Schedule, arguments: Sequence[Tensor | Var], name: str) -> Kernel:
    """The loops of `schedule`. The kernel takes `arguments`, then every other size that it uses."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    _check_arguments(schedule, arguments)
    inner = [t for stage in schedule.stages for t in stage.op.outputs if t not in tensors]
    given = given_tensors(tensors)
    sane = [
        Check(
            size >= 0,
            "ValueError",
            f"{verbatim(tensor.name)} would have the negative size {{}}",
            (size,),
        )
        for tensor in inner
        for size in tensor.shape
        if isinstance(size, Expr)
    ]
    simplify = given.assuming(*(check.condition for check in sane))
    placement = Placement(schedule, tensors, simplify)
    nest, not_for_gpus = build_nest(placement, simplify)
    body = simplify_loops(block(*sane, *placement.checks, nest), given)
    used = free_variables([*captures(body)[1], *(size for t in tensors for size in t.shape)])
    sizes = [var for var in used if var not in set(arguments)]
    outputs = tuple(tensor for tensor in tensors if not tensor.op.is_placeholder)
    return Kernel(name, (*arguments, *sizes), outputs, body, not_for_gpus=not_for_gpus)


def specialise(kernel: Kernel, vector_bytes: int) -> Kernel:
    """`kernel` with flat buffers, explicit vectors and its unrolled loops written out."""
    simplify = given_tensors(kernel.parameters)
    body = simplify_loops(flatten(kernel.body), simplify)
    body = spread_prefetches(body)
    body = vectorize(expand_powers(body), vector_bytes, simplify)
    body = simplify_loops(body, simplify, unroll=True)
    body = hoist_divisions(truncate_divisions(body, simplify))
    result = replace(kernel, body=body)
    verify(result)
    return result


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
