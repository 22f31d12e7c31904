"""Native objects with TVM's names added, and the passage of values between the two sides."""

from __future__ import annotations

from collections.abc import Callable
from functools import singledispatch
from inspect import ismethod
from typing import Any

from tensorsmith.compat.missing import Partial


class Wrapper(Partial):
    """What a subclass does not respell is looked up in `native`."""

    def __init__(self, native: Any) -> None:
        self.native = native

    def __getattr__(self, name: str) -> Any:
        if name == "native" or not hasattr(self.native, name):
            return super().__getattr__(name)
        found = getattr(self.native, name)
        return for_scripts(found) if ismethod(found) else wrap(found)

    def __repr__(self) -> str:
        return repr(self.native)


@singledispatch
def wrap(value: Any) -> Any:
    """`value` as a script expects it. Each wrapper registers the type that it wraps."""
    return type(value)(map(wrap, value)) if type(value) in (list, tuple) else value


def unwrap(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: unwrap(item) for key, item in value.items()}
    return value.native if isinstance(value, Wrapper) else value


def for_scripts(function: Callable[..., Any]) -> Callable[..., Any]:
    """A native function as one that takes and gives wrappers."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        result = function(*map(unwrap, arguments), **unwrap(keywords))
        is_plain_function = callable(result) and wrap(result) is result
        return for_scripts(result) if is_plain_function else wrap(result)

    return call
