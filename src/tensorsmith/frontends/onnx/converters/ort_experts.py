"""ONNX Runtime's mixtures of experts. A token is multiplied only by the matrices that it picks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.sizes import product
from tensorsmith.compiler.ops.activations import swish
from tensorsmith.compiler.ops.attention import with_sizes
from tensorsmith.compiler.ops.slicing import take_one
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.contrib import contributes, refuse_inputs
from tensorsmith.frontends.onnx.converters.block_weights import (
    bit_width,
    block_weights,
    shaped,
    unpacked,
)
from tensorsmith.frontends.onnx.node import Node

_ATTRIBUTES = (
    "activation_alpha:f activation_beta:f activation_type:s k normalize_routing_weights "
    "swiglu_fusion swiglu_limit:f"
)
_PLAIN: dict[str, Any] = {"swiglu_limit_after_activation": 0, "use_sparse_mixer": 0}
_ACTIVATIONS: dict[str, Callable[[Value], Any]] = {
    "gelu": lambda x: ops.gelu(x, "tanh"),
    "identity": lambda x: x,
    "relu": ops.relu,
    "silu": ops.silu,
}


@contributes("MoE", 6, _ATTRIBUTES, **_PLAIN)
def _float_mixture(node: Node) -> Any:
    layers = [(node.input(at), node.optional(at + 1)) for at in (2, 4)]
    return _mixture(node, layers, node.flag("normalize_routing_weights"))


@contributes(
    "QMoE",
    13,
    f"{_ATTRIBUTES} accuracy_level block_size expert_weight_bits weights_prepacked",
    quant_type="int",
    **_PLAIN,
)
def _quantized_mixture(node: Node) -> Any:
    refuse_inputs(node, 8, 9, 10)
    if node.attribute("weights_prepacked", -1) == 1:
        raise UnsupportedError("weights_prepacked=1 is not supported")
    bits, block = bit_width(node, "expert_weight_bits"), node.attribute("block_size", 0)

    def stack(at: int, zeros_at: int) -> Any:
        require_rank(node.input(at), "the experts' weights", 3)
        experts, columns, depth = (levels := unpacked(node.constant(at), bits)).shape
        size = block if block > 0 else max(depth, 1)
        shape, zeros = (experts, columns, -(-depth // size)), np.array(1 << bits - 1, np.uint8)
        if node.optional(zeros_at):
            if block <= 0:
                raise UnsupportedError("zero points need a block_size")
            zeros = unpacked(node.constant(zeros_at), bits)[..., : shape[2]]
        planes = [levels, shaped(node, at + 1, *shape), zeros]
        return block_weights(node, at, planes, 2, size, rounds=False)

    return _mixture(
        node, [(stack(2, 11), node.optional(4)), (stack(5, 12), node.optional(7))], True
    )


def _mixture(node: Node, layers: Sequence[tuple[Value, Value | None]], normalise: bool) -> Any:
    x, logits, count = node.input(0), node.input(1), node.attribute("k", 1)
    require_rank(x, "the input", 2, 3)
    for weights, _ in layers:
        require_rank(weights, "the experts' weights", 3)
    tokens, width = product(x.shape[:-1]), x.shape[-1]
    logits = with_sizes(logits, (tokens, layers[0][0].shape[0]), "the router's scores")
    shares, picks = ops.top_k(ops.softmax(logits), count)
    if normalise:
        shares /= ops.sum(shares, -1, keepdims=True)
    picks = ops.reshape(picks, (tokens * count, 1))

    def layer(rows: Value, at: int) -> Any:
        weights, bias = layers[at]
        y = rows @ ops.transpose(ops.gather(weights, take_one(picks, 0, 1)), (0, 2, 1))
        return y if bias is None else y + ops.gather(bias, picks)

    copies = ops.broadcast_to(ops.reshape(x, (tokens, 1, width)), (tokens, count, width))
    y = layer(_activated(node, layer(ops.reshape(copies, (tokens * count, 1, width)), 0)), 1)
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
