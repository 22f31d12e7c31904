"""Recognises GELU where it is spelled out. Every spelling adds one to an error function."""

from __future__ import annotations

from typing import Any

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.passes.scales import unscaled
from tensorsmith.compiler.graph.patterns import number_in
from tensorsmith.compiler.graph.rewrite import rewrite
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ops.activations import erf_plus_one
from tensorsmith.compiler.ops.pointwise import erf


def recognise_gelu(graph: Graph) -> Graph:
    def rule(node: Node, arguments: dict[str, Any]) -> Any:
        result = node.outputs[0] if node.operator is ops.add else None
        if result is None or result.dtype is not FLOAT32:
            return None
        for x, one in (arguments["a"], arguments["b"]), (arguments["b"], arguments["a"]):
            source = x.producer if isinstance(x, Value) and x.ndim == result.ndim else None
            if source and source.operator is erf and number_in(one) == 1:
                # Dividing by the root of two takes longer than multiplying by its inverse.
                argument, factor = unscaled(source.inputs[0])
                return erf_plus_one(argument * factor)
        return None

    return rewrite(graph, rule)
