"""Plugins as PyTorch operators and modules, which `ts.compile` knows when it meets them."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import count
from typing import Any

import torch

from tensorsmith.errors import ArgumentError, Error, UnsupportedError
from tensorsmith.frontends.plugins import apply_plugin
from tensorsmith.frontends.torch.call import CONVERTERS, Call
from tensorsmith.integrations.libraries import also
from tensorsmith.integrations.torch.calls import Caller
from tensorsmith.plugins.operators import PluginOperator, Types

_NAMESPACE = "tensorsmith_plugins"
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")
_MOST_SHAPES = 256


class PluginModule(torch.nn.Module):
    """A plugin with its attributes. It takes the inputs, and gives a tensor or a tuple of them."""

    def __init__(self, operator: str, attributes: str) -> None:
        super().__init__()
        # Both are strings, so that the module can be copied and pickled.
        self.operator, self.attributes = operator, attributes

    def forward(self, *inputs: torch.Tensor) -> Any:
        outputs = getattr(torch.ops.tensorsmith_plugins, self.operator).default(
            inputs, self.attributes
        )
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def extra_repr(self) -> str:
        return f"{self.operator}, {self.attributes}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not _exists(state["operator"]):
            raise ArgumentError(
                f"the module uses the plugin {state['operator']}, which is not loaded",
                hint='call load_plugins(folder, ["torch"]) first',
            )
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def adapt(operator: PluginOperator) -> Callable[..., PluginModule]:
    """A function of the attributes that makes a module."""
    if operator.key:
        name = f"{operator.name}_{operator.key}"
    else:
        # A function has no hash of what it does, and PyTorch lets no name be used again.
        names = (f"{operator.name}_{number}" for number in count())
        name = next(name for name in names if not _exists(name))
    if not _exists(name):
        _register(name, operator)
    return lambda **attributes: PluginModule(name, operator.encode(attributes))


def _exists(name: str) -> bool:
    return hasattr(torch.ops.tensorsmith_plugins, name)


def _register(name: str, operator: PluginOperator) -> None:
    caller_of = cache(Caller)

    @lru_cache(_MOST_SHAPES)
    def caller(attributes: str, types: Types, target: str) -> Caller:
        return caller_of(operator.library(types, attributes, target)["main"])

    def run(inputs: Sequence[torch.Tensor], attributes: str) -> Sequence[torch.Tensor]:
        return list(caller(attributes, _types(inputs), _target(inputs))(*inputs))

    def trace(inputs: Sequence[torch.Tensor], attributes: str) -> Sequence[torch.Tensor]:
        types = _types(inputs)
        if any(isinstance(size, str) for _, shape in types for size in shape):
            return list(caller(attributes, types, _target(inputs)).fake(*inputs))
        outputs = operator.model(types, attributes).outputs.values()
        return [inputs[0].new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in outputs]  # type: ignore[arg-type]

    def convert(call: Call, inputs: Sequence[Any], attributes: str) -> Any:
        return apply_plugin(operator, call.sizing, inputs, json.loads(attributes))

    def differentiate(*_: Any) -> None:
        raise UnsupportedError(f"the plugin {operator.name} has no gradient")

    schema = f"{name}(Tensor[] inputs, str attributes) -> Tensor[]"
    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    kernel = torch.compiler.disable(partial(_reporting, run))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    op = getattr(torch.ops.tensorsmith_plugins, name).default
    torch.library.register_fake(op, partial(_reporting, trace), lib=_LIBRARY)
    torch.library.register_autograd(op, differentiate, lib=_LIBRARY)
    CONVERTERS[op] = convert


def _reporting(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Error as error:
        raise also(error, RuntimeError) from None


def _types(inputs: Sequence[torch.Tensor]) -> Types:
    return tuple((str(x.dtype).removeprefix("torch."), tuple(map(_size, x.shape))) for x in inputs)


def _size(size: int | torch.SymInt) -> int | str:
    return size if type(size) is int else int(size) if str(size).isdecimal() else str(size)


def _target(inputs: Sequence[torch.Tensor]) -> str:
    return "cuda" if any(x.is_cuda for x in inputs) else "cpu"
