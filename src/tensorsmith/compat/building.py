"""`tvm.build`, `tvm.compile` and `relax.build`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import tensorsmith as ts
from tensorsmith.compat.ir import IRModule, Model, only_model
from tensorsmith.compat.kernels import PrimFunc
from tensorsmith.compat.modules import BuiltModule, built
from tensorsmith.compat.targets import native_target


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
            return built(only_model(inputs).compile, machine)
        inputs = _lowered(inputs.functions)
    elif isinstance(inputs, ts.te.Schedule):
        # Scripts go on to change the schedule, which must not change a later export.
        inputs, args = ts.lower(inputs, args, name), None
    return built(partial(ts.build, inputs, args), machine)


def build_relax(
    mod: Any, target: Any = None, params: Mapping[str, Any] | None = None
) -> BuiltModule:
    return built(only_model(mod).bind(params).compile, native_target(target))


def _lowered(functions: Mapping[str, PrimFunc]) -> Sequence[Any]:
    return [ts.lower(f.schedule(), f.arguments, f.symbol or name) for name, f in functions.items()]
