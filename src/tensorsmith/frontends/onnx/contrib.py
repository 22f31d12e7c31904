"""ONNX Runtime's own operators, for which the onnx package has no schema to hold a node to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.frontends.onnx.node import CONVERTERS, Converter, Item, Node
from tensorsmith.frontends.onnx.validity import (
    NEWEST_OPSET,
    check_attribute_types,
    check_attributes,
)

DOMAIN = "com.microsoft"
WINDOW = "auto_pad:s dilations:is kernel_shape:is pads:is strides:is"
# Those that it writes in the standard domain.
UNOFFICIAL: set[str] = set()
_TYPES = {"f": "float", "fs": "floats", "i": "int", "is": "ints", "s": "string", "ss": "strings"}


def contributes(
    op_type: str, inputs: int | None, attributes: str = "", *, domain: str = DOMAIN, **only: Any
) -> Callable[[Converter], Converter]:
    """Register a converter that reads so many `inputs` and the `attributes`. Each of the attributes
    in `only` must have that value, since the converter computes no other.

    An attribute that is no integer is written as `name:type`, with a key of `_TYPES`.
    """
    parts = (one.partition(":") for one in attributes.split())
    types = {name: _TYPES[kind or "i"] for name, _, kind in parts}

    def register(converter: Converter) -> Converter:
        def checked(node: Node) -> Any:
            if domain and node.opset != 1:
                raise UnsupportedError(f"{domain} has no version {node.opset}, only 1")
            check_attributes(node.proto, [*types, *only], "ONNX Runtime")
            check_attribute_types(node.proto, types)
            for name, value in only.items():
                if (found := node.attribute(name, value)) != value:
                    raise UnsupportedError(f"{name}={found} is not supported")
            refuse_inputs(node, *range(inputs or len(node.items), len(node.items)))
            return converter(node)

        CONVERTERS[f"{domain}.{op_type}" if domain else op_type] = checked
        UNOFFICIAL.update([] if domain else [op_type])
        return converter

    return register


def refuse_inputs(node: Node, *positions: int) -> None:
    for at in positions:
        if any(node.items[at : at + 1]):
            raise UnsupportedError(f"input {at}, {node.proto.input[at]!r}, is not supported")


def as_standard(
    node: Node, op_type: str, operands: Sequence[Item], opset: int = NEWEST_OPSET, **given: Any
) -> Any:
    """The standard operator on `operands`, with the attributes `given` or else those of `node`."""
    standard = replace(node.with_attributes(**given), opset=opset, items=[*operands])
    standard.proto.op_type, standard.proto.domain = op_type, ""
    return CONVERTERS[op_type](standard)
