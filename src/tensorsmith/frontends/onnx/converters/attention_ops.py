"""ONNX's attention and rotary embeddings."""

from __future__ import annotations

from typing import Any

from tensorsmith.common.errors import ModelError, ShapeError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import promote
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import different_size
from tensorsmith.compiler.ops.attention import (
    attend,
    attention_scores,
    mask_scores,
    rotary_embedding,
    with_sizes,
)
from tensorsmith.compiler.ops.normalization import masked_softmax
from tensorsmith.compiler.ops.precision import converted
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.node import Node, converts
from tensorsmith.frontends.onnx.reader import element_type


def _by_head(node: Node, position: int, attribute: str) -> Any:
    """An input as `[batch, heads, positions, features]`. With three axes, it has heads joined."""
    x = node.input(position)
    if x.ndim != 3:
        require_rank(x, f"the input {node.proto.input[position]!r}", 4)
        return x
    return split_heads(x, node.attribute(attribute))


def split_heads(x: Value, heads: Dim) -> Any:
    require_rank(x, "an input of attention", 3)
    if isinstance(heads, int) and heads < 1:
        raise ModelError(f"the number of heads must be positive, got {heads}")
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(y: Value) -> Any:
    batch, heads, length, features = y.shape
    return ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (batch, length, heads * features))


def _shaped_as_input(node: Node, y: Value) -> Any:
    return join_heads(y) if node.input(0).ndim == 3 else y


@converts("Attention")
def _attention(node: Node) -> Any:
    query = _by_head(node, 0, "q_num_heads")
    key, value = (_by_head(node, position, "kv_num_heads") for position in (1, 2))
    past_key, past_value = node.optional(4), node.optional(5)
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    if past_key is not None:
        key = ops.concatenate([past_key, key], axis=2)
        value = ops.concatenate([past_value, value], axis=2)
    key = with_sizes(key, (query.shape[0], *key.shape[1:]), "the keys")
    value = with_sizes(value, (*key.shape[:3], value.shape[3]), "the values")
    scores = attention_scores(query, key, node.attribute("scale", None))
    cap = node.attribute("softcap", 0.0)
    capped = ops.tanh(scores / cap) * cap if cap > 0 else scores
    masked = _masked(node, capped)
    if precision := node.attribute("softmax_precision", 0):
        masked = converted(masked, promote(masked.dtype, element_type(precision)))
    weights = masked_softmax(masked)
    result = _shaped_as_input(node, converted(attend(weights, value), query.dtype))
    stages, shown = (scores, capped, masked, weights), node.attribute("qk_matmul_output_mode", 0)
    if shown not in range(len(stages)):
        raise ModelError(f"qk_matmul_output_mode cannot be {shown}")
    return result, key, value, converted(stages[shown], query.dtype)


def _masked(node: Node, scores: Value) -> Any:
    mask, past, lengths = node.optional(3), node.optional(4), node.optional(6)
    if past is not None and lengths is not None:
        raise ModelError("nonpad_kv_seqlen cannot be combined with past_key")
    behind, ahead = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(behind, ahead) < -1:
        raise ModelError(f"a window size must be -1 or more, got {min(behind, ahead)}")
    return mask_scores(
        scores,
        mask,
        lengths,
        past=0 if past is None else past.shape[2],
        behind=None if behind < 0 else behind,
        ahead=0 if node.attribute("is_causal", 0) else None if ahead < 0 else ahead,
        short_mask=node.opset >= 24,
    )


@converts("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Any:
    x, cos, sin = _by_head(node, 0, "num_heads"), node.input(1), node.input(2)
    require_rank(cos, "the cosines", 2, 3)
    pairs = (node.attribute("rotary_embedding_dim", 0) or x.shape[3]) // 2
    if different_size(cos.shape[-1], pairs):
        raise ShapeError(f"there are {cos.shape[-1]} cosines for {pairs} pairs of features")
    interleaved = node.flag("interleaved")
    return _shaped_as_input(node, rotary_embedding(x, cos, sin, node.optional(3), interleaved))
