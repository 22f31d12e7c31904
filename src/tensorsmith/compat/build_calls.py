"""`tvm.build`, `tvm.compile`, `relax.build`, and the passes before them.

`ts.compile` has one list of passes of its own, so only binding has anything to do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any, TypeAlias

import tensorsmith as ts
from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compat.ir_module import IRModule, Model, only_model
from tensorsmith.compat.runtime_modules import BuiltModule
from tensorsmith.compat.targets import native_target
from tensorsmith.compat.tensor_ir import PrimFunc

Pass: TypeAlias = Callable[[IRModule], IRModule]


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str = "default_function",
) -> BuiltModule:
    """`inputs` is a schedule, what `lower` gave, a PrimFunc or an IRModule."""
    if isinstance(inputs, PrimFunc | Model):
        inputs = IRModule.from_expr(inputs)
    # Releases without `te.create_schedule` take the target second.
    if isinstance(inputs, IRModule) and target is None:
        args, target = None, args
    machine = native_target(target, target_host)
    if isinstance(inputs, IRModule):
        if not all(isinstance(function, PrimFunc) for function in inputs.functions.values()):
            return BuiltModule(only_model(inputs).compile, machine)
        inputs = _lowered(inputs.functions)
    elif isinstance(inputs, ts.te.Schedule):
        # Scripts go on to change the schedule, which must not change a later export.
        inputs, args = ts.lower(inputs, args, name), None
    return BuiltModule(partial(ts.build, inputs, args), machine)


def build_relax(
    mod: Any, target: Any = None, params: Mapping[str, Any] | None = None
) -> BuiltModule:
    return BuiltModule(only_model(mod).bind(params).compile, native_target(target))


def _lowered(functions: Mapping[str, PrimFunc]) -> Sequence[Any]:
    return [ts.lower(f.schedule(), f.arguments, f.symbol or name) for name, f in functions.items()]


def pass_context(opt_level: int = 2, **settings: Any) -> AbstractContextManager[None]:
    if (settings.get("config") or {}).get("tir.add_lower_pass"):
        hint = "make the change in the tensor expression or in its schedule"
        raise UnsupportedError("passes of your own cannot be added to lowering", hint=hint)
    return nullcontext()


def done_when_building() -> Pass:
    return lambda module: module


def bind_params(func_name: str, params: Mapping[Any, Any]) -> Pass:
    """A key is a parameter or its name."""
    named = {getattr(key, "name_hint", key): value for key, value in params.items()}
    return lambda module: module.with_function(func_name, only_model(module[func_name]).bind(named))


def sequential(passes: Sequence[Pass]) -> Pass:
    return lambda module: reduce(lambda result, run: run(result), passes, module)
