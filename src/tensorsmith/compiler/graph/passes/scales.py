"""Gathers the constant factors on the operands of a batched product into one, on the left.

Exporters scale attention's queries and keys apart. That costs a pass over each, and the keys are
the whole cache. The queries take the factor in the kernel that makes them. Each term of the
product keeps its size, where a factor on the result would come too late to stop an overflow.
"""

from __future__ import annotations

from typing import Any

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.patterns import is_batched_product, is_view, number_in
from tensorsmith.compiler.graph.rewrite import rewrite
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ir.sizes import product, same_size

# Beyond these, an operand that took the other's factor could itself overflow or underflow.
_SMALLEST, _LARGEST = 2.0**-8, 1.0


def gather_scales(graph: Graph) -> Graph:
    def rule(node: Node, arguments: dict[str, Any]) -> Any:
        if node.operator is ops.divide:
            # Dividing each result would take longer than multiplying it.
            source, factor = unscaled(node.outputs[0])
            is_product = source.producer and is_batched_product(source.producer)
            return arguments["a"] * factor if is_product else None
        if not is_batched_product(node) or node.inputs[1].data is not None:
            return None
        (a, left), (b, right) = (unscaled(arguments[name]) for name in "ab")
        return None if left == right == 1 else ops.matmul(_scaled(a, left * right), b)

    return rewrite(graph, rule)


def _scaled(x: Value, factor: float) -> Any:
    """`x * factor`, taken before any views that only rearrange `x`."""
    node = x.producer
    if not (node and is_view(node) and len(node.inputs) == 1):
        return x * factor
    (source,) = node.inputs
    if not same_size(product(source.shape), product(x.shape)):
        return x * factor
    return x.graph.adopt(node, [_scaled(source, factor)])[0]


def unscaled(x: Value) -> tuple[Value, float]:
    """`x` as a value times a moderate constant, which may be 1."""
    node = x.producer
    if not node or node.operator not in (ops.multiply, ops.divide) or x.dtype is not FLOAT32:
        return x, 1
    source, other = node.arguments["a"], node.arguments["b"]
    if node.operator is ops.multiply and number_in(other) is None:
        source, other = other, source
    number = number_in(other)
    if not number or not isinstance(source, Value):
        return x, 1
    # The product may also convert integers, or add axes.
    if source.dtype is not FLOAT32 or source.ndim != x.ndim:
        return x, 1
    factor = number if node.operator is ops.multiply else 1 / number
    return (source, factor) if _SMALLEST <= abs(factor) <= _LARGEST else (x, 1)
