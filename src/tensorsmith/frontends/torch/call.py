"""One call in an exported graph as a converter sees it, and the table of converters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.graph.sizing import Sizing
from tensorsmith.compiler.ir.build import as_expr
from tensorsmith.compiler.ir.dtype import BOOL, FLOAT64, DType, as_dtype
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ops import pointwise
from tensorsmith.compiler.ops.precision import converted, working_dtype
from tensorsmith.runtime.dlpack import import_array

# A symbolic int, bool or float of PyTorch's is an expression.
Scalar: TypeAlias = "bool | int | float | Expr"
Operand: TypeAlias = "Value | Scalar"


@dataclass(frozen=True)
class Complex:
    """A complex tensor."""

    real: Value
    imag: Value


def element_type(dtype: torch.dtype) -> DType:
    try:
        return as_dtype(str(dtype).removeprefix("torch."))
    except ArgumentTypeError:
        raise UnsupportedError(f"the element type {dtype} is not supported") from None


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """The contents of `tensor`, shared if it is dense and in main memory."""
    if tensor.is_meta:
        raise UnsupportedError("it is on the meta device, so it has no values")
    element_type(tensor.dtype)
    # `.numpy()` would leave the user's tensor unresizable for good.
    return import_array(tensor.detach().to_dense().cpu().resolve_neg().contiguous())


@dataclass(frozen=True)
class Call:
    """PyTorch has worked out the type of every result, so its rules of promotion need no copy."""

    node: torch.fx.Node
    region: Region

    @property
    def sizing(self) -> Sizing:
        return self.region.sizing

    @property
    def graph(self) -> Graph:
        return self.region.graph

    @property
    def dtype(self) -> DType:
        """The type of the result, or of the first one, or of its parts if it is complex."""
        example = self.node.meta["val"]
        dtype = (example[0] if isinstance(example, Sequence) else example).dtype
        return element_type(dtype.to_real())

    @property
    def promoted(self) -> DType:
        """The type in which the first two arguments meet."""
        a, b = (_example(argument) for argument in self.node.args[:2])
        return element_type(torch.result_type(a, b))

    def tensor(self, x: Operand, dtype: DType | None = None) -> Value:
        """`x` as a tensor of `dtype`, by default the result's."""
        dtype = dtype or self.dtype
        if isinstance(x, Value):
            if x.dtype.is_float and dtype.is_integer:
                wrapped: Value = pointwise.wrap_to_integer(x, dtype)
                return wrapped
            # PyTorch reaches a 16-bit float through float32, and so rounds twice.
            return x if x.dtype == dtype else converted(converted(x, working_dtype(dtype)), dtype)
        if isinstance(x, Expr):
            return self.tensor(self.graph.from_elements([x], (), x.dtype), dtype)
        with np.errstate(all="ignore"):
            number = np.array(x).astype(working_dtype(dtype).numpy)
            return self.graph.constant(number.astype(dtype.numpy))

    def fitting(self, x: Operand) -> Operand:
        """`x`, for the operators that refuse a number beyond the range of the result's type."""
        dtype = self.dtype
        if not isinstance(x, int | float) or dtype is BOOL:
            return x
        if dtype.is_float:
            fits = not torch.finfo(getattr(torch, dtype)).max < abs(x) < math.inf
        else:
            lowest, highest = dtype.limits
            wraps = isinstance(x, int) and not lowest
            fits = (-highest if wraps else lowest) <= x <= highest
        if not fits:
            raise ArgumentError(f"{x} does not fit in {dtype}, and PyTorch refuses it too")
        return x

    def boxed(self, x: Operand | Complex) -> Value:
        """`x` as a tensor of its own type."""
        if isinstance(x, Value):
            return x
        if isinstance(x, Complex):
            raise UnsupportedError("a result is complex", hint="return torch.view_as_real of it")
        return self.tensor(x, FLOAT64 if isinstance(x, float) else as_expr(x).dtype.stored)

    def shape(self, sizes: Sequence[Dim]) -> list[Dim]:
        """`sizes` fit for a shape. A literal -1 stays."""
        return [size if isinstance(size, int) else self.sizing.size(size) for size in sizes]

    def uses(self, result: int) -> bool:
        """Whether anything reads the `result`th of several results."""
        return any(user.args[1] == result and user.users for user in self.node.users)


def _example(argument: Any) -> Any:
    """Something of the same type and category as `argument`, with no symbolic sizes."""
    example = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
    if isinstance(example, torch.Tensor):
        return torch.empty((1,) * min(example.ndim, 1), dtype=example.dtype)
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(example), example)


Converter: TypeAlias = Callable[..., Any]
CONVERTERS: dict[Any, Converter] = {}
# For the calls that have a complex argument.
COMPLEX_CONVERTERS: dict[Any, Converter] = {}

_USUAL_OVERLOADS = (
    "default",
    "Tensor",
    "Scalar",
    "Tensor_Tensor",
    "Tensor_Scalar",
    "Scalar_Tensor",
)


def converts(
    *names: str, table: dict[Any, Converter] = CONVERTERS
) -> Callable[[Converter], Converter]:
    """Register a function of a `Call` and the arguments of these operators, which are ATen's unless
    they are named `space::name`.

    A name without an overload stands for the usual ones. PyTorch decomposes all that is not here.
    """

    def register(converter: Converter) -> Converter:
        for name in names:
            space, _, local = name.rpartition("::")
            family, _, overload = local.partition(".")
            packet = getattr(getattr(torch.ops, space or "aten"), family)
            wanted = [overload] if overload else set(_USUAL_OVERLOADS) & set(packet.overloads())
            table.update({getattr(packet, one): converter for one in wanted})
        return converter

    return register


def refuse_training(what: str) -> None:
    raise UnsupportedError(f"{what} is in training mode", hint="call .eval() on the module first")
