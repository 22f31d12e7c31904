"""Folds batch normalisation, and any other constant scale or shift per channel, into weights."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.rewrite import rewrite, users
from tensorsmith.compiler.ops.precision import converted, widened

_Vector: TypeAlias = NDArray[np.float64]


def fold_channel_scales(graph: Graph) -> Graph:
    readers = users(graph)

    def rule(node: Node, arguments: dict[str, Any]) -> Value | None:
        operands = [value for _, value in node.operator.operands(arguments)]
        varying = [at for at, value in enumerate(operands) if value.data is None]
        if len(varying) != 1 or not (x := operands[varying[0]]).dtype.is_float:
            return None
        affine = _as_affine(node, arguments, x)
        if affine is None:
            return None
        only_reader = len(readers[node.inputs[varying[0]]]) == 1
        if only_reader and (folded := _into_conv(x, *affine)) is not None:
            return folded
        if node.operator is not ops.batch_norm:
            return None
        # Computing the factor once spares a square root and a division for each element.
        scale, _ = affine
        mean, bias = (arguments[name].data for name in ("mean", "bias"))
        wide = widened(x)
        mean, scale, bias = (_per_channel(v, x.ndim - 2, wide) for v in (mean, scale, bias))
        result: Value = converted((wide - mean) * scale + bias, x.dtype)
        return result

    return rewrite(graph, rule)


def _per_channel(vector: NDArray[Any], trailing: int, like: Value) -> NDArray[Any]:
    return vector.astype(like.dtype.numpy).reshape(-1, *[1] * trailing)


def _as_affine(node: Node, arguments: dict[str, Any], x: Value) -> tuple[_Vector, _Vector] | None:
    """`(scale, shift)`, if the node computes `x * scale + shift` with one of each per channel."""
    if node.operator is ops.batch_norm and arguments["x"] is x:
        names = ("scale", "bias", "mean", "variance")
        scale, bias, mean, variance = (arguments[name].data.astype(np.float64) for name in names)
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + arguments["epsilon"])
            return factor, bias - mean * factor
    if (
        node.operator not in (ops.add, ops.multiply)
        or x.ndim < 3
        or not isinstance(x.shape[1], int)
    ):
        return None
    other = arguments["b"] if arguments["a"] is x else arguments["a"]
    values = other.data if isinstance(other, Value) else other
    if not isinstance(values, np.ndarray | int | float):
        return None
    shape = (1,) * (x.ndim - np.ndim(values)) + np.shape(values)
    if len(shape) > x.ndim or shape[1] not in (1, x.shape[1]) or np.size(values) != shape[1]:
        return None
    vector = np.broadcast_to(np.asarray(values, np.float64).reshape(-1), x.shape[1])
    one, zero = np.ones_like(vector), np.zeros_like(vector)
    return (one, vector) if node.operator is ops.add else (vector, zero)


def _into_conv(x: Value, scale: _Vector, shift: _Vector) -> Value | None:
    if x.producer is None or x.producer.operator is not ops.conv or x.dtype.bits < 32:
        return None
    arguments = x.producer.arguments
    weight, bias = arguments["weight"], arguments["bias"]
    if weight.data is None or (bias and bias.data is None):
        return None
    largest = np.abs(weight.data).max(tuple(range(1, weight.ndim)), initial=0)
    with np.errstate(all="ignore"):
        shift = shift + (bias.data * scale if bias else 0)
        reach, limits = np.abs(largest * scale), np.finfo(x.dtype.numpy)
    # The new weights must neither overflow nor, unless they were as good as zero, underflow.
    vanish = (reach < limits.tiny) & (scale != 0) & (largest >= limits.tiny)
    if vanish.any() or not (np.maximum(reach, np.abs(shift)) <= limits.max).all():
        return None
    if (scale != 1).any():
        scaled = weight.data * scale.reshape(-1, *[1] * (weight.ndim - 1))
        weight = x.graph.shared_constant(scaled.astype(x.dtype.numpy), weight.name)
    bias = _per_channel(shift, 0, x)
    with x.graph.labelled(x.producer.label):
        result: Value = ops.conv(**{**arguments, "weight": weight, "bias": bias})
    return result
