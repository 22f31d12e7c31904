"""TVM's IRModule. Here it holds recipes, which building follows through the native interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tensorsmith as ts
from tensorsmith.common.errors import ArgumentTypeError, UnknownNameError, UnsupportedError
from tensorsmith.compat.arrays import as_arrays
from tensorsmith.compat.missing import Partial


@dataclass(frozen=True)
class Model(Partial):
    """A function of Relay or Relax. `make` gives its graph, given the parameters that are bound."""

    spelling = "tvm.relay.Function"

    make: Callable[[Mapping[str, Any]], ts.Graph]
    bound: Mapping[str, Any] = field(default_factory=dict)

    def bind(self, params: Mapping[str, Any] | None) -> Model:
        return replace(self, bound={**self.bound, **as_arrays(params)})

    def compile(self, target: ts.Target) -> Any:
        return ts.compile(self.make(self.bound), target)


class IRModule(Partial):
    spelling = "tvm.ir.IRModule"

    def __init__(self, functions: Mapping[str, Any] | None = None) -> None:
        self.functions = dict(functions or {})

    def __getitem__(self, name: str) -> Any:
        if name not in self.functions:
            hint = f"the functions are {', '.join(self.functions)}"
            raise UnknownNameError(f"there is no function {name!r}", hint=hint)
        return self.functions[name]

    def __repr__(self) -> str:
        return f"<IRModule with {', '.join(self.functions)}>"

    @staticmethod
    def from_expr(expr: Any) -> IRModule:
        return IRModule({getattr(expr, "symbol", None) or "main": expr})

    def with_function(self, name: str, function: Any) -> IRModule:
        return IRModule({**self.functions, name: function})


def only_model(source: Any) -> Model:
    """The model that `source` is or holds."""
    functions = source.functions if isinstance(source, IRModule) else {"main": source}
    if list(functions) != ["main"]:
        raise UnsupportedError(
            f"a model's library has the one function main, and this has {list(functions)}",
            hint="build each from a module of its own",
        )
    if not isinstance(model := functions["main"], Model):
        raise ArgumentTypeError(f"expected a model's IRModule, got {type(model).__name__}")
    return model
