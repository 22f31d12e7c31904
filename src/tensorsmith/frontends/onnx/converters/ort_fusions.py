"""What ONNX Runtime's optimisers fuse: norms, embeddings, activations and products.

Each is taken apart again, and the graph then fuses it as it would have the original.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT32, INT32
from tensorsmith.compiler.ops.activations import swish
from tensorsmith.compiler.ops.attention import with_sizes
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.contrib import WINDOW, as_standard, contributes
from tensorsmith.frontends.onnx.node import Node

_EPSILON = 1e-12
# The attributes of each activation that can be fused, in the order of its parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ""),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), "alpha"),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), "alpha beta"),
    "Clip": "min max",
    "Selu": "alpha gamma",
}


def plus(x: Value, *others: Value | None) -> Any:
    return sum(filter(None, others), x)


def channels_first(run: Callable[[Value], Value], x: Value, is_last: bool = True) -> Any:
    """`run(x)`, where `x` and the result may have their channels last and `run` has them first."""
    if not is_last:
        return run(x)
    require_rank(x, "the input", 2, float("inf"))
    y = run(ops.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1))))
    return ops.transpose(y, (0, *range(2, y.ndim), 1))


@contributes("Gelu", 1)
@contributes("BiasGelu", 2)
def _gelu(node: Node) -> Any:
    return ops.gelu(plus(node.input(0), node.optional(1)))


@contributes("FastGelu", 2)
def _fast_gelu(node: Node) -> Any:
    return ops.gelu(plus(node.input(0), node.optional(1)), "tanh")


@contributes("GemmFastGelu", 3)
def _gemm_fast_gelu(node: Node) -> Any:
    return ops.gelu(plus(node.input(0) @ node.input(1), node.optional(2)), "tanh")


@contributes("QuickGelu", 1, "alpha:f")
def _quick_gelu(node: Node) -> Any:
    return swish(node.input(0), node.attribute("alpha", 1.702))


@contributes("BiasSplitGelu", 2)
def _bias_split_gelu(node: Node) -> Any:
    require_rank(x := node.input(0) + node.input(1), "the input", 3)
    half = x.shape[2] // 2
    return ops.narrow(x, 2, 0, half) * ops.gelu(ops.narrow(x, 2, half, x.shape[2] - half))


@contributes("BiasAdd", 3)
def _bias_add(node: Node) -> Any:
    return plus(*map(node.input, range(3)))


@contributes("GatedAdd", 3)
def _gated_add(node: Node) -> Any:
    return node.input(0) + node.input(1) * node.input(2)


@contributes("SimplifiedLayerNormalization", 2, "axis epsilon:f stash_type", domain="")
def _simplified_layer_normalization(node: Node) -> Any:
    return as_standard(node, "RMSNormalization", node.items)


@contributes("SkipLayerNormalization", 5, "epsilon:f")
def _skip_layer_normalization(node: Node) -> Any:
    total = plus(node.input(0), node.optional(4)) + node.input(1)
    epsilon = node.attribute("epsilon", _EPSILON)
    result = ops.layer_norm(total, node.input(2), node.optional(3), -1, epsilon)
    mean = ops.mean(wide := converted(total, FLOAT32), -1, keepdims=True)
    return result, mean, ops.rsqrt(ops.var(wide, -1, keepdims=True) + epsilon), total


@contributes("SkipSimplifiedLayerNormalization", 4, "epsilon:f")
def _skip_simplified_layer_normalization(node: Node) -> Any:
    total = plus(node.input(0), node.optional(3)) + node.input(1)
    epsilon, wide = node.attribute("epsilon", _EPSILON), converted(total, FLOAT32)
    factor = ops.rsqrt(ops.mean(wide * wide, -1, keepdims=True) + epsilon)
    mean = ops.full(factor.shape, 0, like=factor)
    return ops.rms_norm(total, node.input(2), -1, epsilon), mean, factor, total


@contributes("EmbedLayerNormalization", 9, "epsilon:f mask_index_type")
def _embed_layer_normalization(node: Node) -> Any:
    tables = [node.optional(at) if at == 4 else node.input(at) for at in range(2, 7)]
    return embedded(node, tables, node.optional(8))


def embedded(node: Node, tables: Sequence[Any], places: Value | None) -> Any:
    """The embeddings normalised, the tokens in each mask, and the embeddings as they were."""
    words, positions, segments, gamma, beta = tables
    ids, kinds, mask = node.input(0), node.optional(1), node.optional(7)
    require_rank(ids, "the ids", 2)
    if (kinds is None) != (segments is None):
        raise ModelError("the ids of segments and their table must be given together")
    places = places or ops.arange(ids.shape[1], like=ids)
    total = ops.gather(words, ids, 0, from_end=False) + ops.gather(positions, places, 0, False)
    if kinds is not None:
        total += ops.gather(segments, with_sizes(kinds, ids.shape, "the segments"), 0, False)
    lengths = ops.full(ids.shape[:1], 0, INT32, like=ids)
    if mask is not None:
        lengths = ops.sum(ops.cast(ops.equal(with_sizes(mask, ids.shape, "the mask"), 1), INT32), 1)
    result = ops.layer_norm(total, gamma, beta, -1, node.attribute("epsilon", _EPSILON))
    return result, lengths, total


@contributes("GroupNorm", 3, "activation channels_last epsilon:f groups")
@contributes("SkipGroupNorm", 5, "activation channels_last epsilon:f groups")
def _group_norm(node: Node) -> Any:
    x, skip, is_last = node.input(0), node.optional(3), node.flag("channels_last", True)
    require_rank(x, "the input", 4)
    if not is_last and any(node.items[3:]):
        raise UnsupportedError("a skip needs channels_last=1")
    if skip is not None and skip.ndim == 2:
        skip = ops.reshape(skip, (skip.shape[0], 1, 1, skip.shape[1]))
    total, scale, bias = plus(x, skip, node.optional(4)), node.input(1), node.input(2)
    groups, epsilon = node.attribute("groups"), node.attribute("epsilon", 1e-5)
    scale, bias = widened(scale), widened(bias)
    norm = partial(ops.group_norm, scale=scale, bias=bias, groups=groups, epsilon=epsilon)
    y = channels_first(norm, widened(total), is_last)
    return converted(ops.silu(y) if node.attribute("activation") else y, x.dtype), total


def _activated(node: Node, x: Value, parameters: Callable[[list[str]], dict[str, float]]) -> Any:
    if not (name := node.attribute("activation", "")):
        return x
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return as_standard(
        replace(node, proto=onnx.NodeProto()),
        name,
        [x],
        10,
        **parameters(_ACTIVATIONS[name].split()),
    )


@contributes("FusedConv", 4, f"activation:s activation_params:fs group {WINDOW}")
def _fused_conv(node: Node) -> Any:
    def parameters(names: list[str]) -> dict[str, float]:
        if len(given := node.attribute("activation_params", [])) < len(names):
            raise ModelError(f"its activation needs {len(names)} parameters, got {len(given)}")
        return dict(zip(names, given, strict=False))

    total = plus(as_standard(node, "Conv", node.items[:3]), node.optional(3))
    return _activated(node, total, parameters)


@contributes("NhwcConv", 3, f"group {WINDOW}")
def _nhwc_conv(node: Node) -> Any:
    require_rank(node.input(1), "the weight", 4)
    others = ops.transpose(node.input(1), (0, 3, 1, 2)), node.optional(2)
    return channels_first(lambda x: as_standard(node, "Conv", [x, *others]), node.input(0))


@contributes("NhwcMaxPool", 1, f"ceil_mode {WINDOW}")
def _nhwc_max_pool(node: Node) -> Any:
    return channels_first(lambda x: as_standard(node, "MaxPool", [x]), node.input(0))


_GEMM = (
    "activation:s activation_alpha:f activation_beta:f activation_gamma:f alpha:f beta:f "
    "transA transB"
)


@contributes("FusedGemm", 3, _GEMM)
def _fused_gemm(node: Node) -> Any:
    def parameters(names: list[str]) -> dict[str, float]:
        given = {name: node.attribute(f"activation_{name}", None) for name in names}
        return {name: value for name, value in given.items() if value is not None}

    return _activated(node, as_standard(node, "Gemm", node.items, 13), parameters)


@contributes("FusedMatMul", 2, "alpha:f transA transB transBatchA transBatchB")
@contributes("TransposeMatMul", 2, "alpha:f transA transB")
def _fused_matmul(node: Node) -> Any:
    def operand(x: Value, name: str) -> Any:
        if x.ndim < 2:
            return x
        *batch, rows, columns = range(x.ndim)
        if node.flag(f"transBatch{name}"):
            rows, *batch, columns = range(x.ndim)
        matrix = (columns, rows) if node.flag(f"trans{name}") else (rows, columns)
        return ops.transpose(x, (*batch, *matrix))

    product = operand(node.input(0), "A") @ operand(node.input(1), "B")
    return product if (alpha := node.attribute("alpha", 1.0)) == 1 else product * alpha


@contributes("CDist", 2, "metric:s")
def _distances(node: Node) -> Any:
    if (metric := node.attribute("metric", "sqeuclidean")) not in ("euclidean", "sqeuclidean"):
        raise UnsupportedError(f"the metric {metric!r} is not supported")
    require_rank(a := node.input(0), "A", 2)
    require_rank(b := node.input(1), "B", 2)
    gaps = ops.reshape(a, (a.shape[0], 1, a.shape[1])) - b
    squares = ops.sum(gaps * gaps, 2)
    return ops.sqrt(squares) if metric == "euclidean" else squares


@contributes("ExpandDims", 2)
def _expand_dims(node: Node) -> Any:
    return as_standard(node, "Unsqueeze", node.items)


@contributes("DequantizeLinear", 3, "axis")
@contributes("GatherND", 2)
@contributes("GridSample", 2, "align_corners mode:s padding_mode:s")
@contributes("QuantizeLinear", 3, "axis")
@contributes("Trilu", 2, "upper")
def _later_standard(node: Node) -> Any:
    return as_standard(node, node.proto.op_type, node.items, 19)


@contributes("CausalConvWithState", 4, "activation:s dilation", ndim=1, channels_last=0)
def _causal_conv(node: Node) -> Any:
    return as_standard(node, "CausalConvWithState", node.items)


# The experimental operators of ONNX's first versions, which ONNX Runtime still has.


def _with_factors(name: str, formula: Callable[[Value, float, float], Any]) -> None:
    contributes(name, 1, "alpha:f beta:f", domain="")(
        lambda node: formula(node.input(0), node.attribute("alpha", 1.0), node.attribute("beta", 0))
    )


_with_factors("Affine", lambda x, alpha, beta: x * alpha + beta)
_with_factors("ParametricSoftplus", lambda x, alpha, beta: ops.softplus(x * beta) * alpha)
_with_factors("ScaledTanh", lambda x, alpha, beta: ops.tanh(x * beta) * alpha)


@contributes("ImageScaler", 1, "bias:fs scale:f", domain="")
@contributes("Scale", 1, "scale:f", domain="")
def _scale(node: Node) -> Any:
    x, bias = node.input(0) * node.attribute("scale", 1.0), node.attribute("bias", None)
    return x + np.array(bias, x.dtype.numpy).reshape(-1, 1, 1) if bias else x


@contributes("Crop", 1, "border:is scale:is", domain="")
def _crop(node: Node) -> Any:
    require_rank(x := node.input(0), "the input", 4)
    border, sizes = node.attribute("border"), node.attribute("scale", None)
    if len(border) != 4 or len(sizes or "hw") != 2:
        raise ModelError("it needs a border of 4 numbers, and any scale must have 2")
    left, top, right, bottom = border
    height, width = sizes or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.narrow(ops.narrow(x, 2, top, height), 3, left, width)


@contributes("DynamicSlice", 4, domain="")
def _dynamic_slice(node: Node) -> Any:
    return as_standard(node, "Slice", node.items)
