"""Holds a model to the opsets that it imports.

A converter reads what it knows of, so whatever else a node says would silently have no effect.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import onnx

from tensorsmith.common.errors import ArgumentTypeError, ModelError, UnsupportedError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.frontends.onnx.function_bodies import find_schema
from tensorsmith.frontends.onnx.narrow_types import Narrow, NarrowType
from tensorsmith.frontends.onnx.node import Node

# Those whose operators the converters were written for.
OLDEST_OPSET, NEWEST_OPSET = 1, 29
_NEWEST_IR_VERSION = 14
# ONNX Runtime has these in every opset, as ONNX later defined them, and its tools write them so.
_AHEAD_OF_THEIR_OPSET = {"LayerNormalization": 17, "ThresholdedRelu": 10}
_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class _Signature:
    """What a schema says, which it would build anew each time that it is asked."""

    # The types of each input, and its group: those of one group have the same type.
    inputs: Sequence[tuple[Collection[str], str | None]]
    input_counts: range
    most_outputs: int
    output_group: str
    attributes: Mapping[str, str]


def check_ir_version(version: int) -> None:
    if version > (newest := max(_NEWEST_IR_VERSION, onnx.IR_VERSION)):
        raise UnsupportedError(f"the model has IR version {version}, and the newest is {newest}")


def check_opset(opset: int) -> None:
    if opset < OLDEST_OPSET:
        raise ModelError(f"the model uses opset {opset}, and the first is {OLDEST_OPSET}")
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model uses opset {opset}, and the newest that onnx {onnx.__version__} defines "
            f"is {newest}",
            hint="upgrade onnx, or export the model for an older opset",
        )


def check_node(node: onnx.NodeProto, opset: int) -> None:
    """For a standard operator. Converters trust the number of inputs and the attributes."""
    signature = _signature(node.op_type, opset)
    counts, given = signature.input_counts, _count(node.input)
    if given > counts[-1] or len(node.input) < counts[0]:
        bound = f"most {counts[-1]}" if given > counts[-1] else f"least {counts[0]}"
        raise ModelError(f"it has {given} input(s), and takes at {bound} in opset {opset}")
    if (given := _count(node.output)) > (most := signature.most_outputs):
        raise ModelError(f"it has {given} outputs, and gives at most {most} in opset {opset}")
    check_attributes(node, signature.attributes, f"opset {opset}")
    check_attribute_types(node, signature.attributes)


def check_attribute_types(node: onnx.NodeProto, types: Mapping[str, str]) -> None:
    for attribute in node.attribute:
        found = onnx.AttributeProto.AttributeType.Name(attribute.type).lower()
        if found != (wanted := types.get(attribute.name, found)):
            raise ModelError(f"the attribute {attribute.name!r} must be of type {wanted}")


def check_attributes(node: onnx.NodeProto, known: Collection[str], authority: str) -> None:
    for name, count in Counter(attribute.name for attribute in node.attribute).items():
        # ONNX leaves such names to tools, for their own notes.
        if name not in known and not name.startswith("__"):
            raise ModelError(
                f"it has the attribute {name!r}, which {authority} does not give it",
                hint=f"it takes {', '.join(sorted(known)) or 'none'}",
            )
        if count > 1:
            raise ModelError(f"it has the attribute {name!r} twice")
    for attribute in node.attribute:
        if attribute.ref_attr_name:
            raise ModelError(f"its attribute {attribute.name!r} is a reference, outside a function")


def check_types(node: Node) -> None:
    """For a standard operator. Types that a later opset admits have a meaning, so they pass."""
    name = node.proto.op_type
    dtypes = [
        x.type.name if isinstance(x, Narrow) else x.dtype if isinstance(x, Value) else None
        for x in node.items
    ]
    fault = _type_fault(_signature(name, node.opset), dtypes)
    if fault and _type_fault(_signature(name, NEWEST_OPSET), dtypes):
        raise ArgumentTypeError(f"{fault}, which opset {node.opset} does not allow")


def narrow_result(node: Node) -> NarrowType | None:
    """For a standard operator: the narrow type that its outputs share with an input."""
    signature = _signature(node.proto.op_type, node.opset)
    alike = (
        at for at, (_, group) in enumerate(signature.inputs) if group == signature.output_group
    )
    return next(filter(None, map(node.narrow_type, alike)), None)


def _type_fault(signature: _Signature, dtypes: Sequence[str | None]) -> str | None:
    groups: dict[str, str] = {}
    for at, dtype in enumerate(dtypes):
        if dtype is None:
            continue
        types, group = signature.inputs[min(at, len(signature.inputs) - 1)]
        if f"tensor({_TYPE_NAMES.get(str(dtype), dtype)})" not in types:
            return f"input {at} is {dtype}"
        if group and groups.setdefault(group, dtype) != dtype:
            return f"it mixes {groups[group]} and {dtype}"
    return None


def _count(names: Sequence[str]) -> int:
    """Those that are left out at the end do not count."""
    return max((at + 1 for at, name in enumerate(names) if name), default=0)


@cache
def _signature(op_type: str, opset: int) -> _Signature:
    schema = find_schema(op_type, max(opset, _AHEAD_OF_THEIR_OPSET.get(op_type, 0)))
    if schema is None:
        later = [n for n in range(opset, NEWEST_OPSET + 1) if find_schema(op_type, n)]
        hint = f"it came with opset {later[0]}" if later else None
        raise ModelError(f"opset {opset} has no such operator", hint=hint)
    if schema.since_version > NEWEST_OPSET:
        raise UnsupportedError(
            f"opset {schema.since_version} changes it, and the newest supported is {NEWEST_OPSET}",
            hint="export the model for that",
        )
    return _Signature(
        [(x.types, x.type_str if x.is_homogeneous else None) for x in schema.inputs],
        range(schema.min_input, schema.max_input + 1),
        schema.max_output,
        schema.outputs[0].type_str,
        {name: attribute.type.name.lower() for name, attribute in schema.attributes.items()},
    )
