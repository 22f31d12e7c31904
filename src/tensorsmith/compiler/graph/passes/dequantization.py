"""Moves dequantisation past products and pools, which then work on the integers themselves.

What follows them, such as a bias, a residual, an activation and the next quantisation, stays as the
model has it, and becomes the epilogue of the integer kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.passes.constants import constant_value
from tensorsmith.compiler.graph.passes.quantized_swish import fuse_quantized_swish
from tensorsmith.compiler.graph.patterns import is_view
from tensorsmith.compiler.graph.rewrite import rewrite
from tensorsmith.compiler.ir.dtype import FLOAT32, INT32
from tensorsmith.compiler.ir.sizes import product, same_size
from tensorsmith.compiler.ops.convolution import add_bias
from tensorsmith.compiler.ops.pointwise import clip
from tensorsmith.compiler.ops.quantization import (
    centre,
    dequantize,
    pool_levels,
    quantize,
    requantize,
)

_LARGEST_LEVEL = 255


def fold_quantization(graph: Graph) -> Graph:
    if not any(node.operator in (quantize, dequantize) for node in graph.nodes):
        return graph
    # Sums of products have no prescribed rounding, so what follows them need not divide exactly.
    inexact: set[Value] = set()

    def rule(node: Node, arguments: dict[str, Any]) -> Any:
        is_product = node.operator in (ops.conv, ops.matmul)
        if is_product or not inexact.isdisjoint(node.inputs):
            inexact.update(node.outputs)
        if is_product:
            return _integer_product(node, arguments)
        if node.operator is quantize:
            unchanged = _unchanged_levels(node, arguments)
            return unchanged or (
                _requantized(node, arguments) if node.inputs[0] in inexact else None
            )
        if node.operator is dequantize and _number(arguments["zero_point"], 1) == 0:
            return dequantize(**{**arguments, "zero_point": None})
        if node.operator in (ops.average_pool, ops.mean):
            return _integer_average(node, arguments)
        return None

    return fuse_quantized_swish(rewrite(graph, rule))


@dataclass(frozen=True)
class _Activation:
    """Stands for `(levels - zero) * scale`, with one scale and zero point for the whole tensor."""

    levels: Value
    scale: Value
    zero: Value | None

    @staticmethod
    def behind(value: Value, commutes: Callable[[Node], bool]) -> _Activation | None:
        """`value`, if it comes from a dequantisation through nodes with which that `commutes`."""
        passed = []
        while (node := value.producer) and len(node.inputs) == 1 and commutes(node):
            passed.append(node)
            (value,) = node.inputs
        if node is None or not _dequantizes_bytes(node):
            return None
        if not all(same_size(product(table.shape), 1) for table in node.inputs[1:]):
            return None
        levels, scale, zero = (node.arguments[name] for name in ("x", "scale", "zero_point"))
        for step in reversed(passed):
            levels = step.operator(**step.operator.with_operands(step.arguments, [levels]))
        return _Activation(levels, ops.reshape(scale, ()), zero and ops.reshape(zero, ()))


def _dequantizes_bytes(node: Node) -> bool:
    is_dequantize = node.operator is dequantize and node.outputs[0].dtype is FLOAT32
    return is_dequantize and node.inputs[0].dtype.bits == 8 and not node.arguments["block"]


def _number(value: Value | float | None, default: float) -> float | None:
    """The one element of `value`, if that is constant."""
    if not isinstance(value, Value):
        return default if value is None else value
    data = constant_value(value) if same_size(product(value.shape), 1) else None
    return None if data is None else float(data.item())


def _unchanged_levels(node: Node, arguments: dict[str, Any]) -> Value | None:
    """The result of a quantisation that only undoes an earlier dequantisation."""
    source = _Activation.behind(arguments["x"], lambda n: is_view(n) or n.operator is ops.max_pool)
    if source is None or source.levels.dtype is not node.outputs[0].dtype:
        return None
    same = _constant_parameters(arguments["scale"], arguments["zero_point"])
    return (
        source.levels if same and same == _constant_parameters(source.scale, source.zero) else None
    )


def _constant_parameters(scale: Value | None, zero: Value | None) -> tuple[float, float] | None:
    """A scale and a zero point for a whole tensor, unless the scale is extreme or negative."""
    step, level, limits = _number(scale, 1), _number(zero, 0), np.finfo(np.float32)
    if step is None or level is None or not limits.tiny < step < limits.max / _LARGEST_LEVEL:
        return None
    return step, level


def _requantized(node: Node, arguments: dict[str, Any]) -> Any:
    x, dtype = arguments["x"], node.outputs[0].dtype
    parameters = _constant_parameters(arguments["scale"], arguments["zero_point"])
    if parameters is None or dtype.bits != 8 or x.dtype is not FLOAT32:
        return None
    scale, zero = parameters
    factor, zero_point = np.array(1 / scale, np.float32), np.array(zero, dtype.numpy)
    x, ends = _unclamped(x)
    levels = np.clip(np.rint(np.float64(factor) * ends) + zero, *dtype.limits).astype(int).tolist()
    return requantize(x, factor, zero_point if zero else None, dtype, levels)


def _unclamped(x: Value) -> tuple[Value, NDArray[np.float64]]:
    """What `x` was before any ReLU or constant clip, and the two ends between which that put it."""
    node = x.producer
    if node and node.operator is ops.relu:
        return node.inputs[0], np.array([0, np.inf])
    if node and node.operator is clip:
        low, high = _number(node.arguments["low"], -np.inf), _number(node.arguments["high"], np.inf)
        if low is not None and high is not None and low <= high and node.inputs[0].ndim == x.ndim:
            return node.inputs[0], np.array([low, high])
    return x, np.array([-np.inf, np.inf])


def _integer_average(node: Node, arguments: dict[str, Any]) -> Any:
    if (source := _Activation.behind(arguments["x"], is_view)) is None:
        return None
    options = [(name, value) for name, value in arguments.items() if name != "x"]
    return pool_levels(source.levels, source.zero, node.operator, options) * source.scale


def _integer_product(node: Node, arguments: dict[str, Any]) -> Any:
    is_conv = node.operator is ops.conv
    x, weight = (value for _, value in list(node.operator.operands(arguments))[:2])
    found = _weights(weight, 0 if is_conv else 1) if is_conv or weight.ndim == 2 else None
    if found is None or (source := _Activation.behind(x, is_view)) is None:
        return None
    levels, scales = (x.graph.shared_constant(array, weight.name) for array in found)
    centred = centre(source.levels, source.zero)
    if is_conv:
        sums = ops.conv(**{**arguments, "x": centred, "weight": levels, "bias": None})
    else:
        sums = centred @ levels
    result = dequantize(sums, source.scale * scales, axis=1 if is_conv else -1)
    return add_bias(result, arguments["bias"]) if arguments.get("bias") else result


def _weights(weight: Value, axis: int) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The centred levels of constant quantised weights, and a scale for each index of `axis`.

    Scales that vary along another axis cannot be taken out of the sums.
    """
    transposes = []
    while (node := weight.producer) and node.operator is ops.transpose:
        transposes.append(node.arguments["axes"])
        (weight,) = node.inputs
    if node is None or not _dequantizes_bytes(node):
        return None
    known = [array for value in node.inputs if (array := constant_value(value)) is not None]
    if len(known) < len(node.inputs) or not known[0].size:
        return None
    levels, *tables = known
    along = [-1 if at == node.arguments["axis"] % levels.ndim else 1 for at in range(levels.ndim)]
    scales, *zero = (table.reshape(along) for table in tables)
    levels = levels.astype(np.int32) - (zero[0] if zero else 0)
    for axes in reversed(transposes):
        levels, scales = levels.transpose(axes), scales.transpose(axes)
    totals = np.abs(levels).sum(tuple(at for at in range(levels.ndim) if at != axis), np.int64)
    if scales.size != scales.shape[axis] or totals.max() * _LARGEST_LEVEL > INT32.limits[1]:
        return None
    return levels, scales.reshape(-1)
