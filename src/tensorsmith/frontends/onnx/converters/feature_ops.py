"""The scalers, imputers and encoders of `ai.onnx.ml`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentTypeError, ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT64, INT64
from tensorsmith.compiler.ops.indexing import within
from tensorsmith.compiler.ops.pointwise import wrap_to_integer
from tensorsmith.compiler.ops.searching import search_sorted
from tensorsmith.compiler.ops.trees import ordered_keys
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx import ml_nodes as ml
from tensorsmith.frontends.onnx.node import Node
from tensorsmith.frontends.onnx.tree_tables import padded


def _per_feature(node: Node, name: str, x: Value) -> NDArray[Any]:
    """One number for each feature of `x`, or one for all."""
    values = ml.listed(node, name, np.float32 if x.dtype.is_float else np.int64)
    require_rank(x, "the input", 1, math.inf)
    if len(values) != 1:
        message = f"{name} has {{}} elements, and the input {{}} features"
        node.sizing.require(x.shape[-1] == len(values), message, len(values), x.shape[-1])
    return values.astype(x.dtype.numpy)


@ml.converts_ml("Scaler")
def _scaler(node: Node) -> Any:
    x = node.input(0)
    x = x if x.dtype is FLOAT64 else ops.cast(x, "float32")
    offset, scale = (_per_feature(node, name, x) for name in ("offset", "scale"))
    return ops.cast((x - offset) * scale, "float32")


@ml.converts_ml("Normalizer")
def _normalizer(node: Node) -> Any:
    x, norm = ops.cast(node.input(0), "float32"), ml.chosen(node, "norm", "MAX", "L1", "L2")
    require_rank(x, "the input", 1, 2)
    size = ops.max(x, -1, True) if norm == "MAX" else ops.norm(x, -1, True, int(norm[1]))
    return x / ops.where(ops.equal(size, 0), 1, size)


@ml.converts_ml("Binarizer")
def _binarizer(node: Node) -> Any:
    x = node.input(0)
    real = x if x.dtype.is_float else ops.cast(x, "float64")
    return ops.cast(ops.greater(real, node.attribute("threshold", 0.0)), x.dtype)


@ml.converts_ml("Imputer")
def _imputer(node: Node) -> Any:
    x = node.input(0)
    kind = "float" if x.dtype.is_float else "int64"
    missing = node.attribute(f"replaced_value_{kind}", 0)
    is_missing = ops.isnan(x) if math.isnan(missing) else ops.equal(x, missing)
    return ops.where(is_missing, _per_feature(node, f"imputed_value_{kind}s", x), x)


@ml.converts_ml("ArrayFeatureExtractor")
def _extractor(node: Node) -> Any:
    x = node.input(0)
    x = ml.as_rows(x) if x.ndim < 2 else x
    return ops.gather(x, ops.reshape(node.input(1), (-1,)), -1, from_end=False)


@ml.converts_ml("FeatureVectorizer")
def _vectorizer(node: Node) -> Any:
    """Each input is cut or padded to its width."""
    inputs, parts = node.all_inputs(), []
    for x, width in zip(inputs, ml.listed(node, "inputdimensions", int, len(inputs)), strict=True):
        rows = ml.as_rows(x) if x.ndim < 2 else ops.reshape(x, (x.shape[0], -1))
        parts.append(ops.pad(ops.cast(rows, "float32"), [(0, 0), (0, int(width) - rows.shape[1])]))
    return ops.concatenate(parts, 1)


@ml.converts_ml("OneHotEncoder")
def _one_hot_encoder(node: Node) -> Any:
    x, categories = node.input(0), np.array(node.attribute("cats_int64s"), np.int64)
    # skl2onnx casts to integers first, which would put NaN in the category 0.
    if x.producer and x.producer.operator is ops.cast and x.dtype is INT64:
        x = x.producer.inputs[0]
    whole = wrap_to_integer(x, INT64) if x.dtype.is_float else ops.cast(x, INT64)
    hot = ops.cast(ops.equal(ops.reshape(whole, (*x.shape, 1)), categories), "float32")
    if node.flag("zeros", True):
        return hot
    return hot * within(ops.max(hot, -1, True), 1, 1, "the count of a value's known categories")


def _entries(node: Node, role: str) -> NDArray[Any]:
    kinds = ("tensor", None), ("int64s", np.int64), ("floats", np.float32)
    given = [x for kind, dtype in kinds if len(x := ml.listed(node, f"{role}_{kind}", dtype))]
    if len(given) != 1:
        raise ModelError(f"it has {len(given)} lists of {role}, expected one")
    return given[0]


@ml.converts_ml("LabelEncoder")
def _label_encoder(node: Node) -> Any:
    x, keys, values = node.input(0), _entries(node, "keys"), _entries(node, "values")
    if len(keys) != len(values):
        raise ModelError(f"it has {len(keys)} keys and {len(values)} values")
    if keys.dtype != x.dtype.numpy:
        raise ArgumentTypeError(f"its keys are {keys.dtype}, and its input is {x.dtype}")
    name, usual = ("default_float", -0.0) if values.dtype.kind == "f" else ("default_int64", -1)
    [default] = ml.listed(node, "default_tensor", None, 1, 0).tolist() or [
        node.attribute(name, usual)
    ]
    if x.dtype.is_float:
        x, keys = ordered_keys(x), ordered_keys(keys)
    # Of equal keys, the last counts.
    keys, places = np.unique(keys[::-1], return_index=True)
    keys, values = padded(keys), padded(values[::-1][places])
    at = ops.minimum(search_sorted(keys, x), len(keys) - 1)
    return ops.where(ops.equal(ops.gather(keys, at), x), ops.gather(values, at), default)
