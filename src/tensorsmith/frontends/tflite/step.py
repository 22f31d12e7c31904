"""A TensorFlow Lite operator as a converter sees it, and the table of converters.

A converter sees real numbers: quantised inputs are dequantised, and its results are quantised.
The graph's passes then make integer kernels of that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentTypeError, ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.graph.passes.constants import constant_value
from tensorsmith.compiler.graph.sizing import Scalar, Sizing
from tensorsmith.compiler.ir.dtype import DType
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ops.pointwise import clip, tanh
from tensorsmith.compiler.ops.quantization import dequantize, quantize
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.tflite.model_file import Operator, Quantization, Tensor
from tensorsmith.frontends.tflite.tensor_data import element_type

if TYPE_CHECKING:
    from tensorsmith.frontends.tflite.frames import Frame


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value


@dataclass(frozen=True)
class Handle:
    """Stands for the variable `name`."""

    name: str


@dataclass(frozen=True)
class EmptyList:
    """A list of tensors is one tensor with an axis more. Until it has an item, it has no shape."""

    length: Dim


Item: TypeAlias = Value | Complex | Handle | EmptyList

ACTIVATIONS: dict[int, Callable[[Any], Any]] = {
    0: lambda x: x,
    1: ops.relu,
    2: lambda x: clip(x, -1, 1),
    3: lambda x: clip(x, 0, 6),
    4: tanh,
}


@dataclass(frozen=True)
class Step:
    """`items` are the inputs as they are stored. With `on_levels`, so are its results."""

    operator: Operator
    frame: Frame
    items: Sequence[Item | None]
    on_levels: bool = False

    @property
    def graph(self) -> Graph:
        return self.frame.region.graph

    @property
    def sizing(self) -> Sizing:
        return self.frame.region.sizing

    def __getitem__(self, option: str) -> Any:
        return self.operator.options[option]

    def has(self, position: int) -> bool:
        return position < len(self.items) and self.items[position] is not None

    def tensor(self, position: int) -> Tensor:
        if not self.has(position) or (tensor := self.operator.inputs[position]) is None:
            raise ModelError(f"input {position} is missing")
        return tensor

    def item(self, position: int) -> Item:
        return self.items[position] if self.tensor(position) else None  # type: ignore[return-value]

    def stored(self, position: int) -> Value:
        """An input, without regard to any quantisation."""
        if not isinstance(item := self.item(position), Value):
            kind = self.tensor(position).dtype
            raise UnsupportedError(f"input {position} is of the type {kind}, which it cannot take")
        return item

    def input(self, position: int, rank: int | None = None) -> Value:
        value = self.stored(position)
        if rank is not None:
            require_rank(value, f"input {position}", rank)
        return value if self.on_levels else dequantized(value, self.tensor(position))

    def all_inputs(self) -> list[Value]:
        """One or more."""
        return list(map(self.input, range(max(len(self.items), 1))))

    def bias(self, position: int, x: int, weight: int) -> Value | None:
        """An integer bias is in the units of the sums of products, whatever the file says."""
        if not self.has(position):
            return None
        bias, a, b = self.stored(position), *(self.tensor(at).quantization for at in (x, weight))
        if not (bias.dtype.is_integer and a and b and bias.data is not None):
            return self.input(position)
        if a.scale.size > 1 or b.scale.size not in (1, bias.data.size):
            raise ModelError("its bias does not fit the scales of its weights")
        with np.errstate(over="ignore"):
            real = (bias.data.ravel() * np.float64(a.scale[0]) * b.scale).astype(np.float32)
        return self.graph.shared_constant(real.reshape(bias.data.shape), bias.name)

    def result(self, position: int = 0) -> Tensor:
        if position >= len(self.operator.outputs):
            raise ModelError(f"output {position} is missing")
        return self.operator.outputs[position]

    def result_type(self, position: int = 0) -> DType:
        return element_type(self.result(position))

    def known(self, position: int) -> NDArray[Any]:
        """The contents of an input that must be known when compiling."""
        if (data := constant_value(self.stored(position))) is None:
            raise UnsupportedError(
                f"{self.tensor(position).name!r} must be known when compiling",
                hint="fix the inputs that it depends on, with `constants=` or `shapes=`",
            )
        return data

    def axes(self, position: int) -> list[int]:
        self.indices(position)
        return list(self.known(position).ravel().tolist())

    def axis(self, position: int) -> int:
        self.indices(position, 1)
        return self.axes(position)[0]

    def scalar(self, position: int) -> Scalar:
        if len(found := self.sizing.scalars(self.input(position))) != 1:
            raise ShapeError(f"input {position} has {len(found)} elements, expected one")
        return found[0]

    def indices(self, position: int, count: int | None = None) -> list[Dim]:
        """The elements of a small input of integers, which may be negative."""
        if not (value := self.stored(position)).dtype.is_integer:
            raise ArgumentTypeError(f"input {position} holds {value.dtype}, expected integers")
        found = [x for x in self.sizing.scalars(value) if not isinstance(x, float)]
        if count not in (None, len(found)):
            raise ShapeError(f"input {position} has {len(found)} elements, expected {count}")
        return found

    def sizes(self, position: int, count: int | None = None) -> list[Dim]:
        """The same, checked not to be negative and fit for a shape."""
        return list(map(self.sizing.size, self.indices(position, count)))


def _tables(quantization: Quantization, dtype: DType) -> tuple[NDArray[Any], NDArray[Any]]:
    scale, zero = quantization.scale, quantization.zero_point
    if zero.min() < dtype.limits[0] or zero.max() > dtype.limits[1]:
        raise ModelError(f"a zero point lies outside {dtype}")
    shape = () if scale.size == 1 else scale.shape
    return scale.reshape(shape), zero.astype(dtype.numpy).reshape(shape)


def dequantized(value: Value, tensor: Tensor) -> Value:
    if not tensor.quantization:
        return value
    scale, zero = _tables(tensor.quantization, value.dtype)
    # Some converters give a bias the axis of its weights.
    axis = tensor.quantization.axis if value.ndim > 1 and scale.ndim else 0
    result: Value = dequantize(value, scale, zero, axis)
    return result


def quantized(value: Value, tensor: Tensor) -> Value:
    if not tensor.quantization:
        return value
    dtype = element_type(tensor)
    scale, zero = _tables(tensor.quantization, dtype)
    result: Value = quantize(value, scale, zero, dtype, tensor.quantization.axis)
    return result


Convert: TypeAlias = Callable[[Step], Any]


class Converter(NamedTuple):
    """One that `moves` some of its inputs only rearranges their elements, so it works as well on
    levels, and on each part of complex numbers. One that is `as_stored` ignores quantisation."""

    convert: Convert
    moves: slice | None = None
    as_stored: bool = False


CONVERTERS: dict[str, Converter] = {}
FIRST, SECOND, ALL = slice(1), slice(1, 2), slice(None)


def converts(
    *names: str, moves: slice | None = None, as_stored: bool = False
) -> Callable[[Convert], Convert]:
    """Register a function that gives an operator's result, or a list of its results, before any
    activation that is fused into it."""

    def register(convert: Convert) -> Convert:
        CONVERTERS.update(dict.fromkeys(names, Converter(convert, moves, as_stored)))
        return convert

    return register
