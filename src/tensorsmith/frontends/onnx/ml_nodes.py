"""What the operators of `ai.onnx.ml` share: their attributes, their scores and their labels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.function_bodies import find_schema
from tensorsmith.frontends.onnx.node import Converter, Node, converts
from tensorsmith.frontends.onnx.validity import check_attributes

DOMAIN, NEWEST_VERSION = "ai.onnx.ml", 5


def converts_ml(op_type: str) -> Callable[[Converter], Converter]:
    """Register a converter, which may trust the names and the types of the node's attributes."""

    def register(converter: Converter) -> Converter:
        @converts(f"{DOMAIN}.{op_type}")
        def checked(node: Node) -> Any:
            _check(node)
            return converter(node)

        return converter

    return register


def _check(node: Node) -> None:
    schema, version = find_schema(node.proto.op_type, node.opset, DOMAIN), f"{DOMAIN} {node.opset}"
    if schema is None:
        raise ModelError(f"{version} has no such operator")
    if schema.since_version > NEWEST_VERSION:
        raise UnsupportedError(
            f"{version} changes it, and the newest supported is {NEWEST_VERSION}"
        )
    if len(node.items) > schema.max_input:
        raise ModelError(f"it has {len(node.items)} inputs, and takes {schema.max_input}")
    check_attributes(node.proto, known := schema.attributes, version)
    for attribute in node.proto.attribute:
        if attribute.name in known and attribute.type != (kind := known[attribute.name].type.value):
            name = onnx.AttributeProto.AttributeType.Name(kind).lower()
            raise ModelError(f"the attribute {attribute.name!r} must be of type {name}")


def listed(node: Node, name: str, dtype: Any = np.float32, *counts: int) -> NDArray[Any]:
    """A list of numbers, which has one of `counts` if any are given. One that is missing is empty,
    and one that is held as a tensor keeps its type."""
    found = node.attribute(f"{name}_as_tensor", node.attribute(name, ()))
    array = found.ravel() if isinstance(found, np.ndarray) else np.array(found, dtype)
    if counts and len(array) not in counts:
        wanted = " or ".join(map(str, dict.fromkeys(counts)))
        raise ModelError(f"{name} has {len(array)} elements, expected {wanted}")
    return array


def matrix(node: Node, name: str, rows: int) -> NDArray[Any]:
    array = listed(node, name)
    if rows < 1 or not array.size or array.size % rows:
        raise ModelError(f"the {array.size} elements of {name} do not make {rows} rows")
    return array.reshape(rows, -1)


def chosen(node: Node, name: str, *options: str, default: int = 0) -> str:
    """An attribute that names one of `options`, or gives its number."""
    value = node.attribute(name, default)
    if value not in (*options, *range(len(options))):
        raise ModelError(f"{name} must be one of {', '.join(options)}, got {value!r}")
    return value if isinstance(value, str) else options[value]


def as_rows(x: Value) -> Any:
    """A vector is one sample."""
    require_rank(x, "the input", 1, 2)
    return x if x.ndim == 2 else ops.reshape(x, (1, *x.shape))


def class_labels(node: Node) -> NDArray[Any]:
    labels = np.append(*(listed(node, f"classlabels_{x}", np.int64) for x in ("ints", "int64s")))
    if not len(labels):
        raise ModelError("it has no class labels")
    return labels


def best_label(labels: NDArray[Any], scores: Value) -> Any:
    return ops.gather(labels, ops.argmax(scores, 1), from_end=False)


def both_sides(score: Value, total: int = 0) -> Any:
    """Two columns that add up to `total`, for a classifier that scores only its second class."""
    return ops.where(np.array([True, False]), total - score, score)


def _softmax_of_nonzeros(x: Value) -> Any:
    is_zero = ops.less_equal(ops.abs(x), 1e-7)
    return ops.where(is_zero, 0, ops.softmax(ops.where(is_zero, -math.inf, x), -1))


def _probit(p: Value) -> Any:
    """Winitzki's approximation, which ONNX's own reference takes for the function."""
    x, a = 2 * p - 1, 0.147
    log = ops.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + log / 2
    return ops.sign(x) * ops.sqrt(2 * (ops.sqrt(middle * middle - log / a) - middle))


_TRANSFORMS: dict[str, Callable[[Value], Any]] = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: ops.softmax(x, -1),
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzeros,
    "PROBIT": _probit,
}


def transform_name(node: Node) -> str:
    return chosen(node, "post_transform", *_TRANSFORMS)


def transformed(node: Node, scores: Value, dtype: Any = "float32") -> Any:
    return ops.cast(_TRANSFORMS[transform_name(node)](scores), dtype)
