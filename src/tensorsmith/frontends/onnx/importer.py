"""Turns an ONNX model into a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from tensorsmith.errors import (
    ModelError,
    ShapeError,
    UnknownNameError,
    UnsupportedError,
    originating_in,
)
from tensorsmith.files import StrPath
from tensorsmith.frontends.onnx import converters  # noqa: F401
from tensorsmith.frontends.onnx.node import CONVERTERS, Node
from tensorsmith.frontends.onnx.reader import element_type, read_model, read_tensor
from tensorsmith.graph.graph import Graph, Value
from tensorsmith.ir.sizes import format_shape

_OLDEST_OPSET = 7
_DEFAULT_DOMAINS = ("", "ai.onnx")
_NODES_LISTED = 3


def import_onnx(
    source: StrPath | onnx.ModelProto, shapes: Mapping[str, Sequence[int | str]]
) -> Graph:
    if isinstance(source, onnx.ModelProto):
        model, folder = source, None
    else:
        model, folder = read_model(source), Path(source).parent
    _refuse_unsupported(model.graph)
    opset = max((i.version for i in model.opset_import if i.domain in _DEFAULT_DOMAINS), default=1)
    if opset < _OLDEST_OPSET:
        raise UnsupportedError(
            f"the model uses opset {opset}, and the oldest supported is {_OLDEST_OPSET}",
            hint="convert it with onnx.version_converter",
        )
    graph = Graph()
    graph.metadata = {entry.key: entry.value for entry in model.metadata_props}
    values = {
        t.name: graph.shared_constant(read_tensor(t, folder), t.name)
        for t in model.graph.initializer
    }
    inputs = [info for info in model.graph.input if info.name not in values]
    if unknown := shapes.keys() - {info.name for info in inputs}:
        hint = f"the inputs are {', '.join(repr(info.name) for info in inputs)}"
        raise UnknownNameError(f"there is no input {min(unknown)!r}", hint=hint)
    for info in inputs:
        with originating_in(f"input {info.name!r}"):
            shape = _input_shape(info, shapes.get(info.name))
            values[info.name] = graph.input(
                info.name, shape, element_type(info.type.tensor_type.elem_type)
            )
    for proto in model.graph.node:
        with originating_in(f"{proto.op_type} {_label(proto)!r}"), graph.labelled(_label(proto)):
            operands = [_lookup(values, name) if name else None for name in proto.input]
            _define(
                values,
                proto,
                CONVERTERS[proto.op_type](Node(proto, opset, graph, operands, folder)),
            )
    for info in model.graph.output:
        graph.output(info.name, _lookup(values, info.name))
    return graph


def _label(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def _refuse_unsupported(graph: onnx.GraphProto) -> None:
    """Name all that is missing at once, so that users need not find out one attempt at a time."""
    missing: dict[str, list[str]] = {}
    pending = [graph]
    for current in pending:
        for node in current.node:
            standard = node.domain in _DEFAULT_DOMAINS
            if not standard or node.op_type not in CONVERTERS:
                name = node.op_type if standard else f"{node.domain}.{node.op_type}"
                missing.setdefault(name, []).append(repr(_label(node)))
            pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]

    def describe(name: str) -> str:
        nodes, more = missing[name][:_NODES_LISTED], len(missing[name]) - _NODES_LISTED
        return f"{name} (at {', '.join(nodes)}{f' and {more} more' if more > 0 else ''})"

    if missing:
        raise UnsupportedError(
            f"unsupported operators: {', '.join(map(describe, sorted(missing)))}"
        )


def _input_shape(
    info: onnx.ValueInfoProto, given: Sequence[int | str] | None
) -> Sequence[int | str | None]:
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError("it is not a tensor")
    if not info.type.tensor_type.HasField("shape"):
        if given is None:
            raise ShapeError("the model does not give its rank", hint="pass `shapes=` or --shape")
        return given
    declared = list(map(_declared_size, info.type.tensor_type.shape.dim))
    if given is None:
        return declared
    if len(given) != len(declared):
        shown = format_shape("?" if size is None else size for size in declared)
        raise ShapeError(
            f"the shape {format_shape(given)} does not have the rank of the model's {shown}"
        )
    return given


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """None is a size that is open and independent of all others."""
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1") else str(dim.dim_param)


def _lookup(values: Mapping[str, Value], name: str) -> Value:
    if name not in values:
        raise ModelError(f"the tensor {name!r} is used before anything defines it")
    return values[name]


def _define(
    values: dict[str, Value], proto: onnx.NodeProto, result: Value | Sequence[Value]
) -> None:
    outputs = [result] if isinstance(result, Value) else result
    if any(proto.output[len(outputs) :]):
        raise UnsupportedError(f"only its first {len(outputs)} output(s) can be computed")
    for name, value in zip(proto.output, outputs, strict=False):
        if name in values:
            raise ModelError(f"the tensor {name!r} is defined twice")
        if name:
            values[name] = value
