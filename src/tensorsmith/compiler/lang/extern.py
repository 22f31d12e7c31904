"""Tensors that a function of the host computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError
from tensorsmith.compiler.lang.loops import Array, Loops
from tensorsmith.compiler.lang.operations import Tensor


@dataclass(frozen=True, eq=False)
class PackedCall:
    name: str
    arguments: tuple[Any, ...]


def call_packed(name: str, *arguments: Any) -> PackedCall:
    """For `extern`: a call of the function that the host has registered as `name`."""
    return PackedCall(name, arguments)


def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[Tensor], list[Array]], PackedCall | Sequence[PackedCall]],
    name: str = "extern",
    dtype: Any = None,
) -> Any:
    """The tensor written by the calls that `fcompute(inputs, outputs)` returns.

    With a list of shapes, the result is a tuple of tensors. `dtype` is one type for all, or a
    list, and by default that of the inputs.
    """
    if not isinstance(inputs, Sequence) or not all(isinstance(x, Tensor) for x in inputs):
        raise ArgumentTypeError(f"the inputs of {name} must be a list of tensors")
    several = isinstance(shape, Sequence) and any(isinstance(one, Sequence) for one in shape)
    shapes = shape if several else [shape]
    if dtype is None:
        if len({x.dtype for x in inputs}) != 1:
            raise ArgumentError(
                f"the type of {name} does not follow from its inputs", hint="give dtype"
            )
        dtype = inputs[0].dtype
    types = dtype if isinstance(dtype, list | tuple) else [dtype] * len(shapes)
    if len(types) != len(shapes):
        raise ArgumentError(f"{name} has {len(shapes)} shapes and {len(types)} types")
    loops = Loops(name)
    calls = fcompute(list(inputs), list(map(loops.output, shapes, types)))
    for call in calls if isinstance(calls, Sequence) else [calls]:
        if not isinstance(call, PackedCall):
            raise ArgumentTypeError(f"the function of {name} must return te.call_packed(...)")
        loops.call_packed(call.name, *call.arguments)
    return loops.finish()
