"""Keeps the steps of a formula on 16-bit floats in float32, as the engines that run ONNX do.

Exporters spell a normalisation out, and the square of 256 is already beyond float16. Products with
weights stay narrow, and so does what they read.
"""

from __future__ import annotations

from typing import Any

from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.patterns import pattern
from tensorsmith.compiler.graph.rewrite import rewrite, users
from tensorsmith.compiler.ops.precision import cast, converted, widened


def widen_formulas(graph: Graph) -> Graph:
    readers = users(graph)
    unrounded: dict[Value, Value] = {}

    def rule(node: Node, arguments: dict[str, Any]) -> Any:
        if node.operator is cast and node.outputs[0].dtype.is_float:
            wide = unrounded.get(node.inputs[0])
            return wide and converted(wide, node.outputs[0].dtype)
        narrow = [x for x in node.inputs if x.dtype.is_half and not x.is_constant]
        if not narrow or not _can_widen(node):
            return None
        if not pattern(node).computes and not all(x in unrounded for x in narrow):
            return None
        pairs = zip(node.inputs, node.operator.operands(arguments), strict=True)
        operands = [unrounded.get(old) or widened(new) for old, (_, new) in pairs]
        result = node.operator(**node.operator.with_operands(arguments, operands))
        if not any(user and _has_weights(user) for user in readers.get(node.outputs[0], ())):
            unrounded[node.outputs[0]] = result
        return converted(result, node.outputs[0].dtype)

    is_narrow = any(x.dtype.is_half for node in graph.nodes for x in node.outputs)
    return rewrite(graph, rule) if is_narrow else graph


def _can_widen(node: Node) -> bool:
    """Whether the node's one result takes its type from the operands."""
    fixed = "dtype" in node.arguments or pattern(node).is_opaque or _has_weights(node)
    return not fixed and not node.definition.is_tuple and node.outputs[0].dtype.is_half


def _has_weights(node: Node) -> bool:
    return pattern(node).formula is None and any(x.is_constant and x.ndim > 1 for x in node.inputs)
