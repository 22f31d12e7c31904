"""ONNX Runtime's attention family. Tensors here have the axes batch, heads, positions, features."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorsmith.common.errors import ModelError, ShapeError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import different_size, larger, normal, same_size
from tensorsmith.compiler.ops.attention import (
    attend,
    attention_scores,
    extend_cache,
    mask_scores,
    slide_cache,
    with_sizes,
)
from tensorsmith.compiler.ops.indexing import within
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.compiler.ops.slicing import take_one
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.contrib import contributes, refuse_inputs
from tensorsmith.frontends.onnx.converters.attention_ops import join_heads, split_heads
from tensorsmith.frontends.onnx.converters.ort_fusions import plus
from tensorsmith.frontends.onnx.converters.parts import split
from tensorsmith.frontends.onnx.converters.quantized_ops import scaled_product
from tensorsmith.frontends.onnx.function_bodies import expand_schema
from tensorsmith.frontends.onnx.node import Node
from tensorsmith.frontends.onnx.validity import NEWEST_OPSET

_COMMON = "mask_filter_value:f num_heads scale:f unidirectional"
_PLAIN: dict[str, Any] = {"do_rotary": 0, "past_present_share_buffer": 0}


@contributes("Attention", 6, f"{_COMMON} qkv_hidden_sizes:is rotary_embedding_dim", **_PLAIN)
def _attention(node: Node) -> Any:
    x, weight = node.input(0), node.input(1)
    require_rank(weight, "the weights", 2)
    sizes = node.attribute("qkv_hidden_sizes", None) or [normal(weight.shape[1] // 3)] * 3
    if len(sizes) != 3:
        raise ModelError(f"qkv_hidden_sizes has {len(sizes)} sizes, expected 3")
    # Whether one product is faster than three is for the graph to decide.
    parts = zip(split(node, weight, 1, sizes), _biases(node, 2, sizes), strict=True)
    projections = [plus(x @ part, bias) for part, bias in parts]
    return _self_attention(node, projections, *map(node.optional, (3, 4, 5)))


@contributes("QAttention", 9, _COMMON, **_PLAIN)
def _quantized_attention(node: Node) -> Any:
    x, weight, bias, x_scale, weight_scale = map(node.input, range(5))
    require_rank(x, "the input", 3)
    merged = scaled_product(x, x_scale, node.optional(6), weight, weight_scale, node.optional(7))
    projections = split(node, merged + bias, 2, [normal(merged.shape[2] // 3)] * 3)
    return _self_attention(node, projections, node.optional(5), node.optional(8), None)


def _biases(node: Node, position: int, sizes: list[Dim]) -> list[Any]:
    if (bias := node.optional(position)) is None:
        return [None] * len(sizes)
    require_rank(bias, "the bias", 1)
    return split(node, bias, 0, sizes)


def _self_attention(
    node: Node, projections: list[Value], mask: Value | None, past: Value | None, bias: Value | None
) -> Any:
    query, key, value = (split_heads(x, node.attribute("num_heads")) for x in projections)
    if past is not None:
        require_rank(past, "the past", 5)
        key, value = _after(take_one(past, 0), key), _after(take_one(past, 1), value)
    behind = 0 if past is None else past.shape[3]
    result = _masked_attention(node, query, key, value, mask, bias, behind)
    return (result, ops.stack([key, value])) if any(node.proto.output[1:]) else result


def _after(past: Value, new: Value) -> Any:
    require_rank(past, "the past", 4)
    sizes = (*new.shape[:2], past.shape[2], new.shape[3])
    return ops.concatenate([with_sizes(past, sizes, "the past"), new], 2)


@contributes("MultiHeadAttention", 8, _COMMON)
def _multi_head_attention(node: Node) -> Any:
    heads, given = node.attribute("num_heads"), [node.input(0), *filter(None, node.inputs[1:3])]
    if given[-1].ndim == 5:
        # Queries, keys and values, or only the last two, are packed along axis 3.
        packed = given.pop()
        count = 3 - len(given)
        packed = with_sizes(packed, (*packed.shape[:2], heads, count, packed.shape[4]), "the input")
        given += [ops.reshape(take_one(packed, at, 3), _joined(packed)) for at in range(count)]
    if len(given) != 3:
        raise ModelError("it needs a key and a value, or else a packed input")
    for x, name in zip(given, ("query", "key", "value"), strict=True):
        require_rank(x, f"the {name}", 3, 3 if name == "query" else 4)
    sizes = [normal(x.shape[-1] * (heads if x.ndim == 4 else 1)) for x in given]
    # Keys and values that are split into heads already have had their bias.
    query, key, value = (
        x if x.ndim == 4 else split_heads(plus(x, bias), heads)
        for x, bias in zip(given, _biases(node, 3, sizes), strict=True)
    )
    key = with_sizes(key, (*query.shape[:2], *key.shape[2:]), "the keys")
    value = with_sizes(value, (*key.shape[:3], value.shape[3]), "the values")
    behind: Dim = 0
    if any(node.items[6:]):
        key, value = _after(node.input(6), key), _after(node.input(7), value)
        behind = node.input(6).shape[2]
        value = with_sizes(value, (*key.shape[:3], value.shape[3]), "the values")
    masks = node.optional(4), node.optional(5)
    return _masked_attention(node, query, key, value, *masks, behind), key, value


def _joined(packed: Value) -> tuple[Dim, ...]:
    batch, length, heads, _, features = packed.shape
    return batch, length, heads * features


def _masked_attention(
    node: Node,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    past: Dim,
) -> Any:
    """A mask only lowers scores, so a query always sees some key."""
    scores = attention_scores(query, key, node.attribute("scale", 0.0) or None)
    if bias is not None:
        scores = mask_scores(scores, bias)
    if mask is not None:
        penalty = np.array(node.attribute("mask_filter_value", -10000.0), scores.dtype.numpy)
        visible = _visible(mask, scores.shape[0], *scores.shape[2:])
        scores = mask_scores(scores, ops.where(visible, np.zeros_like(penalty), penalty))
    if node.flag("unidirectional"):
        causal, count = mask_scores(scores, past=past, ahead=0), query.shape[2]
        if not same_size(key.shape[2], normal(past + count)):
            # The last query sees all the keys, however many there are.
            is_last = ops.equal(ops.flip(ops.arange(count, like=query)), 0)
            causal = ops.where(ops.reshape(is_last, (count, 1)), scores, causal)
        scores = causal
    return join_heads(converted(attend(ops.softmax(scores), value), query.dtype))


def _visible(mask: Value, batch: Dim, queries: Dim, keys: Dim) -> Any:
    """Which keys a mask shows, in a shape that broadcasts to the scores."""
    require_rank(mask, "the mask", 1, 3)
    if mask.ndim == 3:
        mask = with_sizes(mask, (batch, queries, keys), "the mask")
        return ops.reshape(ops.greater(mask, 0), (batch, 1, queries, keys))
    if mask.ndim == 2:
        pairs = zip(mask.shape, (batch, keys), strict=True)
        rows, columns = (1 if same_size(found, 1) else wanted for found, wanted in pairs)
        mask = with_sizes(mask, (rows, columns), "the mask")
        return ops.reshape(ops.greater(mask, 0), (rows, 1, 1, columns))
    # It holds where each sample ends, and perhaps then where each starts.
    has_starts = same_size(mask.shape[0], normal(2 * batch))
    if not (has_starts or same_size(mask.shape[0], normal(3 * batch + 2))):
        mask = with_sizes(mask, (batch,), "the mask")
    places = ops.arange(keys, dtype=mask.dtype, like=mask)
    bounds = (ops.reshape(ops.narrow(mask, 0, at, batch), (batch, 1, 1, 1)) for at in (0, batch))
    before = ops.less(places, next(bounds))
    return ops.bitwise_and(before, ops.less_equal(next(bounds), places)) if has_starts else before


_GROUPED = (
    "causal do_rotary k_norm_epsilon:f kv_cache_bit_width kv_num_heads local_window_size num_heads "
    "q_norm_epsilon:f qk_norm_epsilon:f rotary_interleaved scale:f sliding_window_cache "
    "smooth_softmax softcap:f"
)
_PLAIN_CACHE: dict[str, Any] = {
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
    "qk_output": 0,
}


@contributes("GroupQueryAttention", 16, _GROUPED, **_PLAIN_CACHE)
def _group_query_attention(node: Node) -> Any:
    refuse_inputs(node, 12, 13)
    query, key, value = _grouped_heads(node)
    batch, _, length, _ = query.shape
    if not node.input(5).dtype.is_integer:
        raise ModelError(f"the lengths are {node.input(5).dtype}, expected integers")
    past_key, past_value = node.optional(3), node.optional(4)
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    for past in filter(None, (past_key, past_value)):
        require_rank(past, "the past", 4)
    cached, slides = 0 if past_key is None else past_key.shape[2], node.flag("sliding_window_cache")
    room = node.sizing.size(cached + length if slides else larger(cached, node.size(6)))
    # Each sample has a length of its own. Only in a first step can its tokens end in padding.
    lengths = ops.cast(ops.reshape(node.input(5), (batch,)), "int64") + 1
    count = node.graph.from_elements([length], (), "int64")
    starts = ops.maximum(lengths - count, 0)
    if node.flag("do_rotary"):
        places = ops.reshape(starts, (batch, 1)) + ops.arange(length, like=query)
        tables = node.input(7), node.input(8), node.optional(9) or places
        query, key = (
            ops.rotary_embedding(x, *tables, node.flag("rotary_interleaved")) for x in (query, key)
        )
    if slides:
        gone, going = (_evicted(node, tokens, cached) for tokens in (starts, lengths))
        starts, lengths = starts - gone, lengths - gone
    starts = within(starts, 0, cached, "the number of cached tokens")
    lengths = within(lengths, 0, room, "a length")
    key = extend_cache(past_key, key, starts, room)
    value = extend_cache(past_value, value, starts, room)
    scores = attention_scores(query, key, node.attribute("scale", 0.0) or None)
    if (cap := node.attribute("softcap", 0.0)) > 0:
        scores = ops.tanh(scores / cap) * cap
    scores = _within_reach(node, scores, starts + count, lengths)
    result = attend(ops.masked_softmax(scores), value)
    if (sink := node.optional(11)) or node.attribute("smooth_softmax", 0) == 1:
        # One more score takes its share of the softmax.
        extra = ops.reshape(widened(sink), (query.shape[1], 1, 1)) if sink else 0.0
        result *= ops.sigmoid(ops.logsumexp(scores, -1, keepdims=True) - extra)
    if slides:
        key, value = (slide_cache(x, going - gone, cached) for x in (key, value))
    return join_heads(converted(result, query.dtype)), key, value


def _evicted(node: Node, tokens: Value, capacity: Dim) -> Any:
    """How many of the first `tokens` a sliding cache has dropped. It drops all it can at once."""
    refuse_inputs(node, 10)
    window = node.attribute("local_window_size", -1)
    message = "a sliding cache of {} cannot hold a window of {}"
    node.sizing.require(window > 0 and capacity >= window, message, capacity, window)
    sizes = (capacity, larger(capacity - window, 0) + 1)
    held, step = (node.graph.from_elements([size], (), "int64") for size in sizes)
    return ops.floor_divide(ops.maximum(tokens - held, 0) + step - 1, step) * step


def _grouped_heads(node: Node) -> list[Value]:
    heads, groups = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if any(node.items[1:3]):
        query = split_heads(node.input(0), heads)
        shape = (query.shape[0], groups, *query.shape[2:])
        others = (split_heads(node.input(at), groups) for at in (1, 2))
        parts = [query, *(with_sizes(x, shape, "the keys and values") for x in others)]
    else:
        parts = split(
            node, split_heads(node.input(0), heads + 2 * groups), 1, [heads, *[groups] * 2]
        )
    for at, name in enumerate("qk"):
        if scale := node.optional(14 + at):
            epsilon = node.attribute(
                f"{name}_norm_epsilon", node.attribute("qk_norm_epsilon", 1e-6)
            )
            parts[at] = ops.rms_norm(parts[at], scale, -1, epsilon)
    return parts


def _within_reach(node: Node, scores: Value, ends: Value, lengths: Value) -> Any:
    """`scores`, where the last query stands just before `ends`, and keys stop at `lengths`."""
    window, is_causal = node.attribute("local_window_size", -1), node.flag("causal", True)
    if window == 0 or (window > 0 and not is_causal):
        raise ModelError(f"local_window_size cannot be {window} here")
    reach = {"behind": window - 1 if window > 0 else None, "ahead": 0 if is_causal else None}
    scores = mask_scores(scores, node.optional(10), ends, short_mask=True, **reach)
    return mask_scores(scores, None, lengths)


@contributes(
    "RotaryEmbedding", 4, "interleaved is_packed_batching num_heads rotary_embedding_dim scale:f"
)
def _rotary_embedding(node: Node) -> Any:
    given, places, cos, sin = map(node.input, range(4))
    require_rank(given, "the input", 3, 4)
    require_rank(cos, "the cosines", 2)
    rotated = node.attribute("rotary_embedding_dim", 0)
    if rotated and different_size(cos.shape[1], rotated // 2):
        raise ShapeError(f"there are {cos.shape[1]} cosines for {rotated // 2} pairs of features")
    x = given
    if given.ndim == 3:
        whole = normal(given.shape[2] // larger(2 * cos.shape[1], 1))
        x = split_heads(given, node.attribute("num_heads") if rotated else whole)
    if places.ndim < 2:
        first = ops.reshape(places, (1, 1))
        places = first + ops.arange(x.shape[2], dtype=places.dtype, like=x)
    y = ops.rotary_embedding(x, cos, sin, places, node.flag("interleaved"))
    return join_heads(y) if given.ndim == 3 else y


@contributes(
    "LinearAttention",
    6,
    "chunk_size kv_num_heads q_num_heads scale:f update_rule:s",
    state_window=0,
)
def _linear_attention(node: Node) -> Any:
    """ONNX later took it over, as a function."""
    proto = node.with_attributes().proto
    proto.domain = ""
    return expand_schema(proto, NEWEST_OPSET, node.items)
