"""TVM's passes. `ts.compile` has one list of its own, so only binding has anything to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any, TypeAlias

from tensorsmith.compat.ir import IRModule, only_model

Pass: TypeAlias = Callable[[IRModule], IRModule]


def pass_context(opt_level: int = 2, **settings: Any) -> AbstractContextManager[None]:
    return nullcontext()


def done_when_building() -> Pass:
    return lambda module: module


def bind_params(func_name: str, params: Mapping[Any, Any]) -> Pass:
    """A key is a parameter or its name."""
    named = {getattr(key, "name_hint", key): value for key, value in params.items()}
    return lambda module: module.with_function(func_name, only_model(module[func_name]).bind(named))


def sequential(passes: Sequence[Pass]) -> Pass:
    return lambda module: reduce(lambda result, run: run(result), passes, module)
