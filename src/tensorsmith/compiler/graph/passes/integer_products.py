"""Gives each product of 8-bit activations and constant weights its fastest exact instruction."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.passes.algorithms import filters_last
from tensorsmith.compiler.graph.passes.packing import Blocking
from tensorsmith.compiler.graph.patterns import is_depthwise
from tensorsmith.compiler.graph.rewrite import rewrite
from tensorsmith.compiler.ir.dtype import INT32, DType
from tensorsmith.compiler.ir.sizes import estimate, product, same_shape, same_size
from tensorsmith.compiler.ops.convolution import add_bias
from tensorsmith.compiler.ops.quantization import centre, dequantize, recode
from tensorsmith.compiler.products.direct import integer_depthwise, packed_conv, packed_matmul
from tensorsmith.compiler.products.instructions import Instruction, cheapest_first


def pack_integer_products(graph: Graph, blocking: Blocking) -> Graph:
    dots = {node: dot for node in graph.nodes if (dot := _best_dot(node, blocking))}
    # Whoever else reads the activations takes them in the same form, so only that one is stored.
    forms = {
        _levels(node.inputs[0])[0]: dot.left for node, dot in dots.items() if not is_depthwise(node)
    }

    def rule(node: Node, arguments: dict[str, Any]) -> Any:
        if node.operator is dequantize and (form := forms.get(node.inputs[0])):
            x, zero = _recoded(arguments["x"], arguments["zero_point"], form)
            return dequantize(**{**arguments, "x": x, "zero_point": zero})
        if node not in dots:
            return None
        pack = _convolution if node.operator is ops.conv else _matmul
        return pack(node, arguments, dots[node], blocking)

    return rewrite(graph, rule) if dots else graph


def columns_last(node: Node, weights: NDArray[Any]) -> NDArray[Any]:
    """The weights of a convolution or a matmul, in the order taps, steps, columns."""
    is_conv = node.operator is ops.conv
    return weights.transpose(*range(2, weights.ndim), 1, 0) if is_conv else weights


def _best_dot(node: Node, blocking: Blocking) -> Instruction | None:
    if node.operator not in (ops.conv, ops.matmul):
        return None
    x, weight = node.inputs[:2]
    if not x.producer or x.producer.operator is not centre or weight.data is None:
        return None
    levels, zero = _levels(x)
    # The zero point must be the same for all the products of one sum, as that of a matrix's row is.
    is_conv, varying = node.operator is ops.conv, () if zero is None else zero.shape
    is_uniform = same_size(product(varying if is_conv else varying[-1:]), 1)
    is_bytes = levels.dtype.bits == 8 and same_shape(levels.shape, x.shape)
    if not (is_bytes and is_uniform and (is_conv or weight.ndim == 2)):
        return None
    weights = columns_last(node, weight.data)
    rows = estimate(product(node.outputs[0].shape)) // max(weights.shape[-1], 1)
    # Of two that cost the same, one takes the levels as they are.
    dots = sorted(blocking.dots, key=lambda dot: dot.left is not levels.dtype)
    dots = cheapest_first(dots, weights.shape[-2], max(rows, 1)) if weights.size else []
    return next((dot for dot in dots if dot.is_exact_for(weights)), None)


def _levels(centred: Value) -> tuple[Value, Value | None]:
    assert centred.producer is not None
    return centred.producer.arguments["x"], centred.producer.arguments["zero_point"]


def _recoded(x: Value, zero: Value | None, form: DType) -> tuple[Value, Value]:
    zero = zero or x.graph.constant(np.zeros((), x.dtype.numpy))
    return (x, zero) if x.dtype is form else (recode(x, form), recode(zero, form))


def _matmul(node: Node, arguments: dict[str, Any], dot: Instruction, blocking: Blocking) -> Any:
    (a, zero), b = _recoded(*_levels(arguments["a"]), dot.left), arguments["b"]
    sums = packed_matmul(a, *blocking.pack(b, 1, dot))
    return _without_zero_point(sums, zero, b.data.sum(0, np.int32))


def _convolution(
    node: Node, arguments: dict[str, Any], dot: Instruction, blocking: Blocking
) -> Any:
    (x, zero), weight = _levels(arguments["x"]), arguments["weight"]
    x, zero = _recoded(x, zero, x.dtype if is_depthwise(node) else dot.left)
    weights, zero = filters_last(weight), ops.reshape(zero, ())
    geometry = [arguments[name] for name in ("strides", "pads", "dilations")]
    if is_depthwise(node):
        sums = integer_depthwise(x, zero, ops.cast(weights, dot.right), *geometry)
    else:
        sums = packed_conv(x, zero, *blocking.pack(weights, arguments["groups"], dot), *geometry)
    totals = weight.data.sum(tuple(range(1, weight.ndim)), np.int32, keepdims=True)
    sums = _without_zero_point(sums, zero, totals[:, 0])
    return add_bias(sums, arguments["bias"]) if arguments["bias"] else sums


def _without_zero_point(sums: Value, zero: Value, totals: NDArray[Any]) -> Any:
    """`sums`, less what the zero point added to them, given the total of each column's weights."""
    if zero.data is not None and not zero.data.any():
        return sums
    return sums - ops.cast(zero, INT32) * totals
