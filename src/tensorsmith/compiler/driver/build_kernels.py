"""Builds kernels: each schedule, with its arguments, becomes one function of a library."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError
from tensorsmith.common.target import Target, as_target
from tensorsmith.compiler.driver.compiled_module import CompiledModule, make_module
from tensorsmith.compiler.driver.kernels import at_level
from tensorsmith.compiler.driver.options import Options
from tensorsmith.compiler.driver.signature import bind_sizes
from tensorsmith.compiler.driver.stages import Build
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import all_of
from tensorsmith.compiler.ir.dtype import INDEX
from tensorsmith.compiler.ir.expr import Var
from tensorsmith.compiler.ir.names import Names
from tensorsmith.compiler.ir.program import Entry, Kernel, Program
from tensorsmith.compiler.ir.stmt import Check, Invoke, Output, verbatim
from tensorsmith.compiler.ir.traverse import free_variables
from tensorsmith.compiler.lang.lowering import lower as lowering
from tensorsmith.compiler.lang.lowering.passes import check_accesses
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.schedule import Schedule


@dataclass(frozen=True, eq=False)
class LoweredFunction(Kernel):
    """What `lower` gives and `build` takes: a kernel, and the entry that checks its arguments."""

    entry: Entry
    results: tuple[Tensor, ...]


def lower(
    schedule: Schedule, args: Sequence[Tensor | Var], name: str = "main", simple_mode: bool = False
) -> LoweredFunction:
    """The function `name`, whose parameters are `args`, with the loops that `schedule` makes.

    `simple_mode` is accepted as in TVM, and changes nothing.
    """
    if not isinstance(schedule, Schedule):
        raise ArgumentTypeError(f"expected a schedule, got {type(schedule).__name__}")
    if not isinstance(args, Sequence):
        raise ArgumentTypeError("the arguments must be a list of the inputs and outputs")
    is_name = isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)
    if not is_name or name.startswith("tensorsmith"):
        raise ArgumentError(
            f"{name!r} cannot name a function",
            hint="use a letter, then letters, digits and underscores; 'tensorsmith' is reserved",
        )
    kernel = lowering.lower(schedule, list(args), name)
    results = tuple(tensor for stage in schedule.results for tensor in stage.op.outputs)
    return LoweredFunction(**vars(kernel), entry=_entry(kernel, len(args)), results=results)


def build(
    inputs: Schedule | LoweredFunction | Sequence[LoweredFunction],
    args: Sequence[Tensor | Var] | None = None,
    target: str | Target = "cpu",
    name: str = "main",
    *,
    debug: bool = False,
) -> CompiledModule:
    """Compile a schedule into a module with the function `name`, whose parameters are `args`.

    For several functions in one module, pass a list of what `lower` gives. A `debug` build checks
    every access to memory, even those that were proved to be in range.
    """
    functions = _functions(inputs, args, name)
    kernels = tuple(map(check_accesses, functions) if debug else functions)
    options, entries = Options(as_target(target)), [function.entry for function in functions]
    least, *upgrades = (_program(entries, kernels, at) for at in range(len(options.target.levels)))
    return make_module(Build(options, program=replace(least, upgrades=tuple(upgrades))))


def _program(entries: Sequence[Entry], kernels: Sequence[Kernel], level: int) -> Program:
    def calling(entry: Entry) -> Entry:
        assert isinstance(entry.body, Invoke)
        return replace(entry, body=replace(entry.body, kernel=at_level(entry.name, level)))

    renamed = (replace(kernel, name=at_level(kernel.name, level)) for kernel in kernels)
    return Program(tuple(map(calling, entries)), tuple(renamed))


def _functions(inputs: object, args: Any, name: str) -> list[LoweredFunction]:
    if isinstance(inputs, Schedule):
        return [lower(inputs, args, name)]
    functions: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    for function in functions or [inputs]:
        if not isinstance(function, LoweredFunction):
            raise ArgumentTypeError(
                f"expected a schedule or results of ts.lower, got {type(function).__name__}"
            )
    if args is not None:
        raise ArgumentError("lowered functions already have their arguments", hint="use target=")
    names = [function.name for function in functions]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"two functions are named {twice[0]!r}", hint="give ts.lower a name")
    return functions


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
    checks = (*_limit_scalars(parameters), *bind_sizes(parameters, outputs, sizes))
    prologue = (*checks, *map(Output, outputs))
    return Entry(
        kernel.name, parameters, outputs, Invoke(kernel.name, (*parameters, *sizes)), prologue
    )


def _limit_scalars(parameters: Sequence[Buffer | Var]) -> Iterator[Check]:
    """Proofs assume that indices do not overflow. Memory bounds those that size a tensor."""
    sizes = set(free_variables(n for p in parameters if isinstance(p, Buffer) for n in p.shape))
    for var in parameters:
        if isinstance(var, Var) and var.dtype is INDEX and var not in sizes:
            message = f"{verbatim(var.name)} is {{}}, but a te.var without a dtype must fit 32 bits"
            yield Check(all_of(var >= -(2**31), var < 2**31), "ValueError", message, (var,))
