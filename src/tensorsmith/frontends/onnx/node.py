"""An ONNX node as a converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from numpy.typing import NDArray

from tensorsmith.errors import ModelError, UnsupportedError
from tensorsmith.frontends.onnx.reader import read_tensor
from tensorsmith.graph.graph import Graph, Value
from tensorsmith.graph.passes.constants import constant_value

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Node:
    """`opset` is the version that the model imports. An omitted input is None."""

    proto: onnx.NodeProto
    opset: int
    graph: Graph
    inputs: list[Value | None]
    folder: Path | None

    def input(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise ModelError(f"input {position} is missing")
        return value

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def known(self, position: int) -> NDArray[Any] | None:
        """The contents of an optional input that must be known when compiling."""
        value = self.optional(position)
        data = value and constant_value(value)
        if value is not None and data is None:
            raise UnsupportedError(f"the input {self.proto.input[position]!r} must be a constant")
        return data

    def integers(self, name: str, position: int, since: int) -> list[int] | None:
        """A list that is an attribute before opset `since`, and a constant input from then on."""
        values = self.attribute(name, None) if self.opset < since else self.known(position)
        return None if values is None else [int(value) for value in getattr(values, "flat", values)]

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                if isinstance(value, onnx.TensorProto):
                    return read_tensor(value, self.folder)
                return value.decode(errors="replace") if isinstance(value, bytes) else value
        if default is _REQUIRED:
            raise ModelError(f"the attribute {name!r} is missing")
        return default


Converter: TypeAlias = Callable[[Node], Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Register a function that gives the value, or the values, of a node's outputs."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register
