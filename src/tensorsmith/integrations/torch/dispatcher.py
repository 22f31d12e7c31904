"""Registers compiled functions with PyTorch's dispatcher."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import Any

import torch
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tensorsmith.common.files import StrPath
from tensorsmith.compiler.codegen.cache import content_key
from tensorsmith.integrations import libraries
from tensorsmith.integrations.torch.calls import Caller, recall, remember
from tensorsmith.runtime import module as runtime
from tensorsmith.runtime.description import Parameter
from tensorsmith.runtime.function import Function

_NAMESPACE: Any = torch.library.Library("tensorsmith", "FRAGMENT")  # type: ignore[no-untyped-call]
PLAIN_CPU = (
    torch.DispatchKeySet(torch.DispatchKey.CPU).add(torch.DispatchKey.AutogradCPU).raw_repr()
)
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# By their hashes, so that a file which is named twice gives one operator.
_loaded: dict[str, runtime.Module] = {}


def operator(
    function: Function | runtime.Module | StrPath,
    *,
    backward: Function | runtime.Module | StrPath | None = None,
    output_shape: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """`function` as an operator, which takes the inputs and gives a tensor or a tuple of them.

    A module, or the path of a library, stands for its entry function. `backward` takes the same
    inputs and then a gradient for each floating-point output, and gives a gradient for each
    floating-point tensor among the inputs. Where the inputs do not determine the outputs' sizes,
    `output_shape(*inputs)` does. The operator is named `name`, or as the function, and a hash.
    """
    if name is not None and not (isinstance(name, str) and _IDENTIFIER.fullmatch(name)):
        raise ArgumentError(f"{name!r} cannot name an operator", hint="use an ASCII identifier")
    if output_shape is not None and not callable(output_shape):
        raise ArgumentTypeError("output_shape must be a function of the inputs")
    derivative = None if backward is None else _as_function(backward)
    return _define(_as_function(function), derivative, output_shape, name)


class Module(torch.nn.Module):
    """A compiled function as a module. It takes the arguments of `operator`."""

    def __init__(
        self,
        function: Function | runtime.Module | StrPath,
        *,
        backward: Function | runtime.Module | StrPath | None = None,
        output_shape: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.operator = operator(function, backward=backward, output_shape=output_shape, name=name)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.operator(*inputs, **named)

    def extra_repr(self) -> str:
        return str(self.operator._schema)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names the operator, as an exported program does."""
        return {**super().__getstate__(), "operator": self.operator._opname}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not hasattr(torch.ops.tensorsmith, name := state["operator"]):
            raise ArgumentError(
                f"the module uses the operator {name}, which does not exist yet",
                hint="call `operator` with its function first",
            )
        found = getattr(torch.ops.tensorsmith, name).default
        super().__setstate__({**state, "operator": found})  # type: ignore[no-untyped-call]


def _as_function(source: Function | runtime.Module | StrPath) -> Function:
    if isinstance(source, Function):
        return source
    module = libraries.as_module(source)
    if module is not source:
        module = _loaded.setdefault(libraries.digest(module), module)
    return module[module.entry_name]


@cache
def _define(
    function: Function,
    backward: Function | None,
    output_shape: Callable[..., Any] | None,
    stem: str | None,
) -> Any:
    if backward:
        _require_derivative(function, backward)
    name = _fresh_name(stem or function.name, function, backward)
    caller, has_one = Caller(function, output_shape), len(function.outputs) == 1

    def run(*inputs: Any) -> Any:
        return caller(*inputs)[0] if has_one else caller(*inputs)

    def trace(*inputs: Any) -> Any:
        return caller.fake(*inputs)[0] if has_one else caller.fake(*inputs)

    is_pure = libraries.is_pure(function)
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.nondeterministic_seeded] * (not is_pure)]
    _NAMESPACE.define(name + _schema(function), tags=tags)
    result = getattr(torch.ops.tensorsmith, name).default
    if not is_pure:
        _NAMESPACE._register_effectful_op(result.name(), EffectType.ORDERED)
    kernel = _with_autograd(result, run, function, backward)
    # Dynamo would trace into a kernel that it finds Python running.
    _NAMESPACE.impl(name, torch.compiler.disable(run), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _NAMESPACE.impl(name, torch.compiler.disable(kernel), "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
    torch.library.register_fake(result, trace, lib=_NAMESPACE)
    return result


def _fresh_name(stem: str, function: Function, backward: Function | None) -> str:
    """The same in every process, for saved programs, and new for new code, for PyTorch's caches."""
    parts = (part for f in (function, backward) if f for part in (libraries.digest(f), f.name))
    first = f"{stem}_{content_key(*parts)[:12]}"
    names = (f"{first}_{number}" if number else first for number in count())
    return next(name for name in names if not hasattr(torch.ops.tensorsmith, name))


def _schema(function: Function) -> str:
    inputs = function.inputs
    names = [parameter.name for parameter in inputs]
    if not all(_IDENTIFIER.fullmatch(n) and not keyword.iskeyword(n) for n in names):
        names = [f"input{at}" for at in range(len(inputs))]
    arguments = [
        f"{_type(parameter)} {name}{'=None' * all(later.optional for later in inputs[at:])}"
        for at, (parameter, name) in enumerate(zip(inputs, names, strict=True))
    ]
    return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(function.outputs))})"


def _type(parameter: Parameter) -> str:
    if parameter.shape is not None:
        return "Tensor?" if parameter.optional else "Tensor"
    return (
        "float" if "float" in parameter.dtype else "bool" if parameter.dtype == "bool" else "SymInt"
    )


def _differentiable(parameters: Sequence[Parameter]) -> list[int]:
    return [at for at, p in enumerate(parameters) if p.shape is not None and "float" in p.dtype]


def _require_derivative(function: Function, backward: Function) -> None:
    def kinds(parameters: Sequence[Parameter]) -> list[tuple[str, int]]:
        return [(p.dtype, -1 if p.shape is None else len(p.shape)) for p in parameters]

    takes = [*function.inputs, *(function.outputs[at] for at in _differentiable(function.outputs))]
    gives = [function.inputs[at] for at in _differentiable(function.inputs)]
    if kinds(backward.inputs) != kinds(takes) or kinds(backward.outputs) != kinds(gives):
        expected = " -> ".join(f"({', '.join(map(str, side))})" for side in (takes, gives))
        raise ArgumentTypeError(
            f"the backward function is {backward._signature}, expected the types of {expected}",
            hint="it takes the inputs and the outputs' gradients, and gives the inputs' gradients",
        )


def below_autograd(op: Any, keys: Any, *inputs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *inputs)


def refuse_tangents(name: str, inputs: Sequence[Any]) -> None:
    """PyTorch would take the outputs' tangents to be zero."""
    unpack: Any = forward_ad.unpack_dual
    if forward_ad._current_level >= 0 and any(
        torch.is_tensor(x) and unpack(x).tangent is not None for x in inputs
    ):
        cause = f"{name} has no forward-mode derivative"
        error = UnsupportedError(cause, hint="detach its inputs, or use reverse mode")
        raise libraries.also(error, RuntimeError)


def _with_autograd(
    op: Any, run: Callable[..., Any], function: Function, backward: Function | None
) -> Callable[..., Any]:
    """The kernel for autograd. Unlike `register_autograd`'s, it dispatches a plain call once."""
    sources, results = _differentiable(function.inputs), _differentiable(function.outputs)
    derivative = backward and _define(backward, None, None, None)

    class Compiled(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, keys: Any, *inputs: Any) -> Any:
            remember(ctx, function._with_defaults(inputs) if derivative else ())
            return below_autograd(op, keys, *inputs)

        @staticmethod
        def backward(ctx: Any, *slopes: Any) -> tuple[Any, ...]:
            if not derivative:
                raise UnsupportedError(
                    f"{function.name} has no backward function",
                    hint="pass `backward`, or call it under torch.no_grad()",
                )
            found = derivative(*recall(ctx), *(slopes[at] for at in results))
            by_position = dict(zip(sources, found if sources[1:] else [found], strict=True))
            wanted = enumerate(ctx.needs_input_grad, start=-1)
            return tuple(by_position[at] if is_wanted else None for at, is_wanted in wanted)

    def kernel(keys: Any, *inputs: Any) -> Any:
        refuse_tangents(function.name, inputs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return Compiled.apply(keys, *inputs)  # type: ignore[no-untyped-call]
        return run(*inputs) if keys.raw_repr() == PLAIN_CPU else below_autograd(op, keys, *inputs)

    return kernel
