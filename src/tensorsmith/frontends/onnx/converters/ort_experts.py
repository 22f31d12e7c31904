"""ONNX Runtime's mixtures of experts. A token is multiplied only by the matrices that it picks."""

from __future__ import annotations

import math
from typing import Any

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.sizes import product
from tensorsmith.compiler.ops.activations import swish
from tensorsmith.compiler.ops.attention import with_sizes
from tensorsmith.compiler.ops.slicing import take_one
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.contrib import contributes
from tensorsmith.frontends.onnx.node import Node

_ATTRIBUTES = (
    "activation_alpha:f activation_beta:f activation_type:s k normalize_routing_weights "
    "swiglu_fusion swiglu_limit:f"
)
_PLAIN: dict[str, Any] = {"swiglu_limit_after_activation": 0, "use_sparse_mixer": 0}
_ACTIVATIONS = {
    "gelu": lambda x: ops.gelu(x, "tanh"),
    "identity": lambda x: x,
    "relu": ops.relu,
    "silu": ops.silu,
}


@contributes("MoE", 6, _ATTRIBUTES, **_PLAIN)
def _mixture(node: Node) -> Any:
    x, logits, count = node.input(0), node.input(1), node.attribute("k", 1)
    require_rank(x, "the input", 2, 3)
    require_rank(logits, "the router's scores", 2)
    for at in (2, 4):
        require_rank(node.input(at), "the experts' weights", 3)
    tokens, width = product(x.shape[:-1]), x.shape[-1]
    logits = with_sizes(logits, (tokens, node.input(2).shape[0]), "the router's scores")
    shares, picks = ops.top_k(ops.softmax(logits), count)
    if node.flag("normalize_routing_weights"):
        shares /= ops.sum(shares, -1, keepdims=True)
    picks = ops.reshape(picks, (tokens * count, 1))

    def layer(rows: Value, at: int) -> Any:
        matrices = ops.gather(node.input(at), take_one(picks, 0, 1))
        y, bias = rows @ ops.transpose(matrices, (0, 2, 1)), node.optional(at + 1)
        return y if bias is None else y + ops.gather(bias, picks)

    copies = ops.broadcast_to(ops.reshape(x, (tokens, 1, width)), (tokens, count, width))
    y = layer(_activated(node, layer(ops.reshape(copies, (tokens * count, 1, width)), 2)), 4)
    weighted = ops.reshape(y, (tokens, count, width)) * ops.reshape(shares, (tokens, count, 1))
    return ops.reshape(ops.sum(weighted, 1), x.shape)


def _activated(node: Node, x: Value) -> Any:
    name, fusion = node.attribute("activation_type", "relu"), node.attribute("swiglu_fusion", 0)
    if name in _ACTIVATIONS:
        return _ACTIVATIONS[name](x)
    if (name, fusion) != ("swiglu", 1):
        raise UnsupportedError(f"{name!r} with swiglu_fusion={fusion} is not supported")
    pairs = ops.reshape(x, (*x.shape[:-1], x.shape[-1] // 2, 2))
    limit = node.attribute("swiglu_limit", math.inf)
    gate = swish(ops.minimum(take_one(pairs, 0, 3), limit), node.attribute("activation_alpha", 1.0))
    linear = ops.clip(take_one(pairs, 1, 3), -limit, limit)
    return gate * (linear + node.attribute("activation_beta", 0.0))
