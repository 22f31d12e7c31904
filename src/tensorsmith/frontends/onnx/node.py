"""An ONNX node as a converter sees it, and the table of converters."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentTypeError, ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.graph.passes.constants import constant_value
from tensorsmith.compiler.graph.sizing import Scalar, Sizing
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.dtype import DType
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import static_shape
from tensorsmith.frontends.onnx.narrow_types import Narrow, NarrowType
from tensorsmith.frontends.onnx.reader import element_type, read_sparse_tensor, read_tensor

_REQUIRED: Any = object()


class ConstantNeededError(UnsupportedError):
    """A rank or an axis depends on the contents of the model's `inputs`."""

    def __init__(self, cause: str, inputs: tuple[str, ...]) -> None:
        if inputs:
            cause += f", but it depends on the model's input {' and '.join(map(repr, inputs))}"
        fix = "that with `constants=` or --constant" if inputs else "open sizes with `shapes=`"
        super().__init__(cause, hint=f"fix {fix}")
        self.inputs = inputs


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence. It exists only while importing, so its length is a constant."""

    items: tuple[Value, ...]


# None is an omitted input, or an optional that is empty.
Item: TypeAlias = Value | Narrow | TensorList | None


@dataclass(frozen=True)
class Node:
    """`opset` is the version that the model imports. `items` are the node's inputs."""

    proto: onnx.NodeProto
    opset: int
    region: Region
    items: list[Item]
    folder: Path | None

    @property
    def graph(self) -> Graph:
        return self.region.graph

    @property
    def sizing(self) -> Sizing:
        return self.region.sizing

    @property
    def inputs(self) -> list[Value | None]:
        return [self.optional(at) for at in range(len(self.items))]

    def input(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise ModelError(f"input {position} is missing")
        return value

    def all_inputs(self) -> list[Value]:
        """One or more."""
        return list(map(self.input, range(max(len(self.items), 1))))

    def optional(self, position: int) -> Value | None:
        item = self.items[position] if position < len(self.items) else None
        if isinstance(item, TensorList):
            raise ModelError(f"input {position} is a sequence, expected a tensor")
        return item.value if isinstance(item, Narrow) else item

    def narrow_type(self, position: int) -> NarrowType | None:
        """The type of an input whose values are held in a wider one."""
        item = self.items[position] if position < len(self.items) else None
        return item.type if isinstance(item, Narrow) else None

    def sequence(self, position: int) -> tuple[Value, ...]:
        item = self.items[position]
        if not isinstance(item, TensorList):
            raise ModelError(f"input {position} is not a sequence")
        return item.items

    def known(self, position: int) -> NDArray[Any] | None:
        """The contents of an optional input that must be known when compiling."""
        value = self.optional(position)
        data = constant_value(value) if value else None
        if value is not None and data is None:
            cause = f"{self.proto.input[position]!r} must be known when compiling"
            raise ConstantNeededError(cause, tuple(self.region.model_inputs(value)))
        return data

    def constant(self, position: int) -> NDArray[Any]:
        """The same of a required one."""
        data = self.known(position)
        if data is None:
            raise ModelError(f"input {position} is missing")
        return data

    def integers(self, name: str, position: int, since: int) -> list[int] | None:
        """A list that is an attribute before opset `since`, and a constant input from then on."""
        values = self.attribute(name, None) if self.opset < since else self.known(position)
        return None if values is None else [int(value) for value in getattr(values, "flat", values)]

    def scalars(self, position: int) -> list[Scalar]:
        """The elements of a small input: numbers if constant, else expressions."""
        if static_shape((value := self.input(position)).shape) is None:
            cause = f"the length of {self.proto.input[position]!r} must be known when compiling"
            raise ConstantNeededError(cause, tuple(self.region.model_inputs(value)))
        return self.sizing.scalars(value)

    def scalar(self, position: int) -> Scalar:
        """The one element of an input."""
        found = self.scalars(position)
        if len(found) != 1:
            raise ShapeError(f"input {position} has {len(found)} elements, expected one")
        return found[0]

    def indices(self, position: int) -> list[Dim]:
        """The elements of a small input of integers, which may be negative."""
        if not (dtype := self.input(position).dtype).is_integer:
            raise ArgumentTypeError(f"input {position} holds {dtype}, expected integers")
        return [x for x in self.scalars(position) if not isinstance(x, float)]

    def sizes(self, position: int) -> list[Dim]:
        """The elements of a small input, checked not to be negative and fit for a shape."""
        return list(map(self.sizing.size, self.indices(position)))

    def size(self, position: int) -> Dim:
        """The one element of an input, checked not to be negative and fit for a shape."""
        return self.sizing.size(as_index(self.scalar(position)))

    def attributes(self) -> dict[str, Any]:
        """All of them, with lists of strings decoded as well."""
        found = {one.name: self.attribute(one.name) for one in self.proto.attribute}
        for one in self.proto.attribute:
            if one.strings:
                found[one.name] = [text.decode(errors="replace") for text in one.strings]
        return found

    def with_attributes(self, **given: Any) -> Node:
        """A copy in which those `given` hide its own."""
        proto = copy.copy(self.proto)
        for name, value in given.items():
            proto.attribute.insert(0, onnx.helper.make_attribute(name, value))
        return replace(self, proto=proto)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.attribute(name, default))

    def dtype(self, name: str, default: DType) -> DType:
        code = self.attribute(name, None)
        return default if code is None else element_type(code)

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                if isinstance(value, onnx.TensorProto):
                    return read_tensor(value, self.folder)
                if isinstance(value, onnx.SparseTensorProto):
                    return read_sparse_tensor(value, self.folder)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        if default is _REQUIRED:
            raise ModelError(f"the attribute {name!r} is missing")
        return default


Converter: TypeAlias = Callable[[Node], Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Register a function that gives the value, or the values, of a node's outputs, or else an
    ONNX function that computes them.

    An operator of another domain than the standard one is named `domain.Operator`.
    """

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def maps(op_type: str, operator: Callable[..., Any], inputs: int = 1, **defaults: Any) -> None:
    """Register an operator that takes a node's first `inputs`, and then its attributes in the order
    of their `defaults`."""
    CONVERTERS[op_type] = lambda node: operator(
        *map(node.input, range(inputs)), *(node.attribute(*entry) for entry in defaults.items())
    )
