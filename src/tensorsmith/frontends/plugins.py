"""Operators that the user supplies, as the frontends see them."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tensorsmith.common.errors import ArgumentTypeError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.graph.sizing import Sizing
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.operator import Operator

Attributes: TypeAlias = Mapping[str, Any]
Results: TypeAlias = tuple[Value, ...]

PLUGIN_HINT = "a plugin can supply an operator: see `plugins=` or --plugin"


class Plugin(ABC):
    name: str

    @abstractmethod
    def apply(self, sizing: Sizing, inputs: Sequence[Value], attributes: Attributes) -> Results:
        """Add the operator to the graph of `sizing`."""

    @abstractmethod
    def check_attributes(self, attributes: Attributes) -> None:
        """Refuse what is wrong whatever the inputs are."""


class Expression(Plugin):
    """A function that takes tensors, then attributes by name, and gives tensor expressions."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self._signature = inspect.signature(function)

        def define(
            inputs: Sequence[Tensor], attributes: Sequence[tuple[str, Any]]
        ) -> tuple[Tensor, ...]:
            self._bind(self._signature.bind, inputs, dict(attributes))
            result = function(*inputs, **dict(attributes))
            results = tuple(result) if isinstance(result, list | tuple) else (result,)
            if not results or not all(isinstance(x, Tensor) for x in results):
                raise ArgumentTypeError(
                    f"it must return tensors, such as te.compute gives, not {result!r}"
                )
            return results

        define.__name__ = name
        self._operator = Operator(define)

    def apply(self, sizing: Sizing, inputs: Sequence[Value], attributes: Attributes) -> Results:
        return tuple(sizing.graph.call(self._operator, inputs, sorted(attributes.items())))

    def check_attributes(self, attributes: Attributes) -> None:
        self._bind(self._signature.bind_partial, (), attributes)

    def _bind(self, bind: Callable[..., Any], inputs: Sequence[Any], named: Attributes) -> None:
        try:
            bind(*inputs, **named)
        except TypeError as error:
            raise ArgumentTypeError(f"{self.name}{self._signature}: {error}") from None


class Plugins:
    """What `ts.compile` got as `plugins`. They stand in only for operators that we lack."""

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        hint = 'pass build_plugins(...)["tensorsmith"], or a dict of functions on tensors'
        if not isinstance(given, Mapping | None):
            raise ArgumentTypeError(f"`plugins` cannot be a {type(given).__name__}", hint=hint)
        self._plugins: dict[str, Plugin] = {}
        for name, item in (given or {}).items():
            if not isinstance(name, str) or not callable(item):
                raise ArgumentTypeError(f"plugins[{name!r}] is not an operator", hint=hint)
            short = name.rpartition(".")[2]
            self._plugins[name] = item if isinstance(item, Plugin) else Expression(short, item)

    def find(self, domain: str, name: str) -> Plugin | None:
        """`domain` is ONNX's, or the namespace of a PyTorch operator."""
        return self._plugins.get(f"{domain}.{name}") or self._plugins.get(name)


def apply_plugin(
    plugin: Plugin, sizing: Sizing, inputs: Sequence[Any], attributes: Attributes
) -> Results:
    if not inputs or not all(isinstance(x, Value) for x in inputs):
        raise ArgumentTypeError(
            f"the plugin {plugin.name} takes one or more tensors, and none may be left out"
        )
    return plugin.apply(sizing, inputs, attributes)
