"""Global functions: Python callables that compiled code finds by name."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import numpy as np

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    ExecutionError,
    UnknownNameError,
)
from tensorsmith.runtime import abi
from tensorsmith.runtime.loader import Host
from tensorsmith.runtime.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_functions: dict[str, Callable[..., Any]] = {}

# Exceptions on their way through compiled code, by the `cause` that stands for them there. When
# several threads of one call fail, only one is claimed, so the oldest are dropped.
_in_flight: dict[int, BaseException] = {}
_causes = itertools.count(1)
_MOST_IN_FLIGHT = 1024


@overload
def register_global_func(name: F, *, override: bool = False) -> F: ...
@overload
def register_global_func(name: str, f: F, override: bool = False) -> F: ...
@overload
def register_global_func(name: str, *, override: bool = False) -> Callable[[F], F]: ...
def register_global_func(name: Any, f: Any = None, override: bool = False) -> Any:
    """Register `f` for compiled code to call. Also a decorator, with or without a name.

    Tensors arrive as `ts.Tensor`, valid until `f` returns. What `f` raises reaches the caller of
    the compiled function.
    """
    if callable(name) and f is None and hasattr(name, "__name__"):
        name, f = name.__name__, name
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a global function's name is a string, got {type(name).__name__}")
    if f is None:
        return lambda function: register_global_func(name, function, override)
    if not callable(f):
        raise ArgumentTypeError(f"cannot register {type(f).__name__}, which is not callable")
    if name in _functions and not override:
        raise ArgumentError(f"{name!r} is already registered", hint="pass override=True")
    _functions[name] = f
    return f


@overload
def get_global_func(name: str, allow_missing: Literal[False] = False) -> Callable[..., Any]: ...
@overload
def get_global_func(name: str, allow_missing: bool) -> Callable[..., Any] | None: ...
def get_global_func(name: str, allow_missing: bool = False) -> Callable[..., Any] | None:
    """The function registered as `name`."""
    if name not in _functions and not allow_missing:
        hint = f"the global functions are {', '.join(sorted(_functions))}"
        raise UnknownNameError(f"no global function is registered as {name!r}", hint=hint)
    return _functions.get(name)


def claim_exception(cause: int) -> BaseException:
    return _in_flight.pop(cause, None) or ExecutionError("a global function failed")


def _call(name: str, values: list[abi.Value], result: abi.Value) -> None:
    arguments = [abi.read_value(value) for value in values]
    arguments = [Tensor(item) if isinstance(item, np.ndarray) else item for item in arguments]
    try:
        answer = get_global_func(name)(*arguments)
    finally:
        # A traceback keeps the arguments, and must not lead to memory that is reused or freed.
        for item in arguments:
            if isinstance(item, Tensor):
                item._array = None
    answer = answer.item() if isinstance(answer, np.generic) else answer
    if isinstance(answer, float):
        result.tag, result.payload.real = abi.TAG_FLOAT, answer
    elif isinstance(answer, int):
        result.tag = abi.TAG_BOOL if isinstance(answer, bool) else abi.TAG_INT
        result.payload.integer = answer


def _serve(_user: int, name: bytes, values: Any, count: int, result: Any, error: Any) -> int:
    try:
        _call(name.decode(), values[:count], result.contents)
    except BaseException as exception:
        error.contents.cause = cause = next(_causes)
        error.contents.kind = type(exception).__name__.encode()[: abi.ErrorRecord.kind.size - 1]
        _in_flight[cause] = exception
        _in_flight.pop(cause - _MOST_IN_FLIGHT, None)
        return -1
    return 0


HOST = Host(abi.HostFunction(_serve), claim_exception)
