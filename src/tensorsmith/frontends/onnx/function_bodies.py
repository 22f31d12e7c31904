"""ONNX's schemas, and the operators that they or a model define as functions of others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any

import onnx

from tensorsmith.common.errors import Error, InternalError, ModelError, ShapeError, UnsupportedError
from tensorsmith.frontends.onnx.narrow_types import Narrow
from tensorsmith.frontends.onnx.node import Item, Node, TensorList
from tensorsmith.frontends.onnx.scopes import subgraphs


def standard(domain: str) -> str:
    """The standard domain has two names."""
    return "" if domain == "ai.onnx" else domain


def full_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if standard(node.domain) else str(node.op_type)


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    ascending = sorted(imports, key=lambda entry: entry.version)
    return {standard(entry.domain): entry.version for entry in ascending}


@cache
def find_schema(op_type: str, opset: int, domain: str = "") -> Any:
    """An `onnx.defs.OpSchema`, whose type stub lacks what concerns functions, or None."""
    try:
        return onnx.defs.get_schema(op_type, min(opset, 1 << 16), domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def is_expandable(op_type: str, opset: int, domain: str = "") -> bool:
    """Whether ONNX defines the operator as a function of others."""
    schema = find_schema(op_type, opset, domain)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


@contextmanager
def diagnosing(node: Node) -> Iterator[None]:
    """Where a converter trips, ask ONNX's own inference whether the node is at fault."""
    try:
        yield
    except Error:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        proto = node.proto
        if schema := find_schema(proto.op_type, node.opset, standard(proto.domain)):
            types = {
                name: _type(x) for name, x in zip(proto.input, node.items, strict=True) if name
            }
            try:
                onnx.shape_inference.infer_node_outputs(schema, proto, types)
            except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as fault:
                raise ShapeError(str(fault).strip()) from None
        raise InternalError(f"its converter failed with {error!r}") from error


def expand_schema(node: onnx.NodeProto, opset: int, items: Sequence[Item]) -> onnx.FunctionProto:
    """The body of a standard operator, for the attributes of `node` and the types of `items`."""
    schema = find_schema(node.op_type, opset, standard(node.domain))
    if schema is None or not is_expandable(node.op_type, opset, standard(node.domain)):
        raise UnsupportedError(f"the operator {full_name(node)} is not supported")
    if schema.has_context_dependent_function:
        version = _closest(schema.context_dependent_function_opset_versions, opset)
        types = [_type(item).SerializeToString() for item in items]
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise ModelError(f"ONNX cannot expand it: {error}") from None
    else:
        version = _closest(schema.function_opset_versions, opset)
        text = schema.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(text)
    if not function.output:
        raise ModelError("ONNX does not define it for these attributes and inputs")
    defaults = (a.default_value for a in schema.attributes.values() if a.default_value.name)
    return instantiate(function, [*defaults, *node.attribute])


def instantiate(
    function: onnx.FunctionProto, attributes: Iterable[onnx.AttributeProto]
) -> onnx.FunctionProto:
    """A copy of `function` with the values of `attributes` wherever it refers to them."""
    values = {a.name: a for a in (*function.attribute_proto, *attributes)}
    result = deepcopy(function)
    pending = list(result.node)
    for node in pending:
        pending += [inner for graph in subgraphs(node) for inner in graph.node]
        _resolve(node, values)
    return result


def _resolve(node: onnx.NodeProto, values: Mapping[str, onnx.AttributeProto]) -> None:
    for at in reversed(range(len(node.attribute))):
        attribute = node.attribute[at]
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in values:
            attribute.CopyFrom(values[reference])
            attribute.name = name
        elif reference:
            del node.attribute[at]


def _closest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type(item: Item) -> onnx.TypeProto:
    if isinstance(item, TensorList):
        return onnx.helper.make_sequence_type_proto(_type(next(iter(item.items), None)))
    if item is None:
        return onnx.TypeProto()
    value, dtype = (item.value, item.type) if isinstance(item, Narrow) else (item, item.dtype)
    shape = [size if isinstance(size, int) else None for size in value.shape]
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy)
    return onnx.helper.make_tensor_type_proto(code, shape)
