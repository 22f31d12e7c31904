"""Builds a kernel: a schedule and its arguments, as a library with one function."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorsmith.driver.module import CompiledModule, Lowered, make_module, silent
from tensorsmith.driver.signature import bind_sizes
from tensorsmith.errors import ArgumentError, ArgumentTypeError
from tensorsmith.ir.buffer import Buffer
from tensorsmith.ir.expr import Var
from tensorsmith.ir.names import Names
from tensorsmith.ir.program import Entry, Kernel, Program
from tensorsmith.ir.stmt import Invoke, Output
from tensorsmith.lang.lowering import lower as lowering
from tensorsmith.lang.printer import format_tensors
from tensorsmith.lang.schedule import Schedule
from tensorsmith.lang.tensor import Tensor
from tensorsmith.target import Target, as_target


def lower(schedule: Schedule, args: Sequence[Tensor | Var], name: str = "main") -> Kernel:
    """The loops that `schedule` makes. Print the result to read them."""
    if not isinstance(schedule, Schedule):
        raise ArgumentTypeError(f"expected a schedule, got {type(schedule).__name__}")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name.startswith("tensorsmith"):
        raise ArgumentError(
            f"{name!r} cannot name a function",
            hint="use letters, digits and underscores, and start with a letter but not 'tensorsmith'",
        )
    return lowering.lower(schedule, list(args), name)


def build(
    schedule: Schedule,
    args: Sequence[Tensor | Var],
    target: str | Target = "cpu",
    name: str = "main",
) -> CompiledModule:
    """Compile `schedule` into a module with the function `name`, whose parameters are `args`."""
    kernel = lower(schedule, args, name)
    expressions = format_tensors([t for stage in schedule.results for t in stage.op.outputs])
    program = Program((_entry(kernel, len(args)),), (kernel,))
    lowered = Lowered(program, levels={"expressions": expressions})
    return make_module(lambda _: lowered, as_target(target), silent)


def _entry(kernel: Kernel, count: int) -> Entry:
    """The checked, exported face of `kernel`, whose first `count` parameters are the user's."""
    names: set[str] = set()
    outer: dict[Buffer | Var, Buffer | Var] = {}
    for parameter in kernel.parameters[:count]:
        # `run` passes arguments by name, so tensors that share a default name get a suffix.
        name = parameter.name if parameter.name not in names else Names(names).fresh(parameter.name)
        names.add(name)
        outer[parameter] = (
            Buffer(name, parameter.dtype, parameter.shape)
            if isinstance(parameter, Buffer)
            else parameter
        )
    parameters = tuple(outer.values())
    outputs = tuple(b for b in map(outer.get, kernel.outputs) if isinstance(b, Buffer))
    sizes = [var for var in kernel.parameters[count:] if isinstance(var, Var)]
    prologue = (*bind_sizes(parameters, outputs, sizes), *map(Output, outputs))
    return Entry(
        kernel.name, parameters, outputs, Invoke(kernel.name, (*parameters, *sizes)), prologue
    )
