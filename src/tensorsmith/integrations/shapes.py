"""The shapes of a function's outputs before it runs, which frameworks ask for as they trace."""

from __future__ import annotations

import ast
import ctypes
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tensorsmith.common.errors import ArgumentTypeError, ShapeError
from tensorsmith.compiler.ir.sizes import format_shape
from tensorsmith.runtime import abi
from tensorsmith.runtime.arguments import Arguments
from tensorsmith.runtime.description import Parameter
from tensorsmith.runtime.function import Function

_NAME = re.compile(r"[A-Za-z_][\w.:]*")
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


@dataclass(frozen=True)
class Traced:
    """A tensor without data. A size may be a framework's symbol, or None if nothing is known."""

    dtype: str
    shape: Sequence[Any]


def require_fit(parameter: Parameter, tensor: Traced) -> None:
    """The library's checks, as far as they can be made while some sizes are unknown."""
    label, wanted = f"input {parameter.name!r}", parameter.shape or ()
    if tensor.dtype != parameter.dtype:
        raise ArgumentTypeError(f"{label} has dtype {tensor.dtype}, expected {parameter.dtype}")
    if len(tensor.shape) != len(wanted) or any(
        type(ours) is type(theirs) is int and ours != theirs
        for ours, theirs in zip(wanted, tensor.shape, strict=True)
    ):
        shapes = format_shape(tensor.shape), format_shape(wanted)
        raise ShapeError(f"{label} has shape {shapes[0]}, expected {shapes[1]}")


def exact_shapes(function: Function, inputs: Sequence[Any]) -> list[list[int | None]]:
    """Ask the library. Inputs are numbers, None, or `Traced` with all their sizes.

    A size that depends on data is None.
    """
    plain = [None if isinstance(item, Traced) else item for item in inputs]
    lenient = [Parameter(p.name, p.dtype, p.shape, p.shape is not None) for p in function.inputs]
    arguments = Arguments.typed(plain, lenient, [False] * len(plain))
    tensors = {at: _without_data(x) for at, x in enumerate(inputs) if isinstance(x, Traced)}
    for at, tensor in tensors.items():
        arguments.values[at].tag = abi.TAG_TENSOR
        arguments.values[at].payload.pointer = ctypes.addressof(tensor)
    ranks = [len(output.shape or ()) for output in function.outputs]
    instance, sizes = function._image.instance, (ctypes.c_int64 * sum(ranks))()
    call = (instance.handle, function._number, arguments.values, len(inputs))
    if instance.library.output_shapes(*call, sizes):
        raise instance.error()
    found = (None if size < 0 else size for size in sizes)
    return [list(islice(found, rank)) for rank in ranks]


def _without_data(tensor: Traced) -> abi.Tensor:
    shape = (ctypes.c_int64 * len(tensor.shape))(*tensor.shape)
    dtype = abi.data_type(abi.numpy_dtype(tensor.dtype))
    return abi.Tensor(None, abi.Device(abi.CPU), len(shape), dtype, shape)


def derived_shapes(
    function: Function,
    inputs: Sequence[Any],
    smaller: Callable[[Any, Any], Any] = min,
    larger: Callable[[Any, Any], Any] = max,
) -> list[list[Any]]:
    """Apply the formulas in the signature to the inputs' sizes. What they leave open is None."""
    known: dict[str, Any] = {}
    for parameter, item in zip(function.inputs, inputs, strict=True):
        if isinstance(item, Traced):
            for name, size in zip(parameter.shape or (), item.shape, strict=True):
                if isinstance(name, str) and size is not None:
                    known.setdefault(name, size)
        elif item is not None:
            known.setdefault(parameter.name, item)
    shapes = [parameter.shape or () for parameter in function.inputs]
    # A model may name a size "past + 1", and in a longer formula that would read as a sum.
    odd = [s for shape in shapes for s in shape if isinstance(s, str) and not _NAME.fullmatch(s)]
    functions = {"min": smaller, "max": larger}

    def derive(size: int | str) -> Any:
        if isinstance(size, int):
            return size
        if size in known or any(name in size for name in odd):
            return known.get(size)
        return _evaluate(size, known | functions)

    return [[derive(size) for size in output.shape or ()] for output in function.outputs]


def _evaluate(formula: str, meanings: Mapping[str, Any]) -> Any:
    def of(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(int() as number):
                return number
            case ast.Name(name):
                return meanings[names[int(name[1:])]]
            case ast.UnaryOp(ast.USub(), operand):
                return -of(operand)
            case ast.BinOp(left, op, right):
                return _ARITHMETIC[type(op)](of(left), of(right))
            case ast.Call(function, arguments):
                return of(function)(*map(of, arguments))
        raise KeyError(tree)

    names = _NAME.findall(formula)
    try:
        numbered = _NAME.sub(lambda match: f"_{names.index(match[0])}", formula)
        return of(ast.parse(numbered, mode="eval").body)
    except (KeyError, SyntaxError, TypeError, ZeroDivisionError):
        return None
