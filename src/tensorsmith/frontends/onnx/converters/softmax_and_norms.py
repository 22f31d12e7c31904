"""ONNX's softmax and normalisations."""

from __future__ import annotations

from typing import Any

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.ir.dtype import promote
from tensorsmith.compiler.ir.sizes import product
from tensorsmith.compiler.ops import normalization, pointwise, reductions
from tensorsmith.compiler.ops.precision import converted, widened, working_dtype
from tensorsmith.compiler.ops.validate import normal_axis, require_rank
from tensorsmith.frontends.onnx.node import Node, converts
from tensorsmith.frontends.onnx.reader import element_type

_EPSILON = 1e-5


def _axes_from(node: Node, default: int) -> list[int]:
    rank = node.input(0).ndim
    return list(range(normal_axis(node.attribute("axis", default), rank), rank))


@converts("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Any:
    plain = node.proto.op_type == "Softmax"
    # Before opset 13 it spans all the axes from `axis` on.
    axes = _axes_from(node, 1) if node.opset < 13 else node.attribute("axis", -1)
    return (normalization.softmax if plain else normalization.log_softmax)(node.input(0), axes)


@converts("Sub")
def _subtract(node: Node) -> Any:
    """Recognises `x - log(sum(exp(x)))`, which rounds a confident row's largest to 0."""
    x, other = node.input(0), node.input(1)
    chain, source = [], other
    for operator in (ops.log, ops.sum, ops.exp):
        if source.producer is None or source.producer.operator is not operator:
            return x - other
        chain.append(source.producer)
        source = source.producer.inputs[0]
    total = chain[1].arguments
    return ops.log_softmax(x, total["axis"]) if source is x and total["keepdims"] else x - other


@converts("Hardmax")
def _hardmax(node: Node) -> Any:
    x = node.input(0)
    if node.opset >= 13:
        return normalization.hardmax(x, node.attribute("axis", -1))
    axis = _axes_from(node, 1)[0]
    rows = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return ops.reshape(normalization.hardmax(rows), x.shape)


@converts("LayerNormalization")
def _layer_normalization(node: Node) -> Any:
    x, axes, epsilon = node.input(0), _axes_from(node, -1), node.attribute("epsilon", _EPSILON)
    result = normalization.layer_norm(x, node.input(1), node.optional(2), axes, epsilon)
    if len(node.proto.output) == 1:
        return result
    stash = element_type(node.attribute("stash_type", 1))
    wide = converted(x, working_dtype(promote(x.dtype, stash)))
    mean = reductions.mean(wide, axes, keepdims=True)
    factor = pointwise.rsqrt(reductions.variance(wide, axes, keepdims=True) + epsilon)
    return result, converted(mean, stash), converted(factor, stash)


@converts("RMSNormalization")
def _rms_normalization(node: Node) -> Any:
    x, scale = node.input(0), node.input(1)
    wide = converted(x, promote(x.dtype, scale.dtype))
    epsilon = node.attribute("epsilon", _EPSILON)
    return converted(
        normalization.rms_norm(wide, scale, _axes_from(node, -1), epsilon), scale.dtype
    )


@converts("InstanceNormalization")
def _instance_normalization(node: Node) -> Any:
    epsilon = node.attribute("epsilon", _EPSILON)
    return normalization.group_norm(*map(node.input, range(3)), epsilon=epsilon)


@converts("GroupNormalization")
def _group_normalization(node: Node) -> Any:
    x, scale, bias = map(node.input, range(3))
    groups, epsilon = node.attribute("num_groups"), node.attribute("epsilon", _EPSILON)
    if node.opset >= 21 or groups < 1:
        return normalization.group_norm(x, scale, bias, groups, epsilon)
    # Before opset 21 there is one scale and one bias for each group.
    require_rank(x, "the input", 2, float("inf"))
    grouped = ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return ops.reshape(normalization.group_norm(grouped, scale, bias, epsilon=epsilon), x.shape)


@converts("BatchNormalization")
def _batch_normalization(node: Node) -> Any:
    x, scale, bias, mean, variance = map(node.input, range(5))
    epsilon = node.attribute("epsilon", _EPSILON)
    if not node.attribute("spatial", 1):
        # Each element of a sample has statistics of its own.
        require_rank(x, "the input", 2, float("inf"))
        rows = ops.reshape(x, (x.shape[0], product(x.shape[1:])))
        vectors = (ops.reshape(one, [-1]) for one in (scale, bias, mean, variance))
        return ops.reshape(ops.batch_norm(rows, *vectors, epsilon), x.shape)
    if node.opset < 14 and any(node.proto.output[1:]):
        raise UnsupportedError("training mode is supported from opset 14 on")
    if not node.attribute("training_mode", 0):
        return ops.batch_norm(x, scale, bias, mean, variance, epsilon)
    wide, axes = widened(x), [0, *range(2, x.ndim)]
    current = reductions.mean(wide, axes), reductions.variance(wide, axes)
    momentum = node.attribute("momentum", 0.9)
    running = (
        old * momentum + converted(new * (1 - momentum), old.dtype)
        for old, new in zip((mean, variance), current, strict=True)
    )
    return ops.batch_norm(x, scale, bias, *current, epsilon), *running


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node) -> Any:
    x, axes = node.input(0), node.attribute("axes", [0, 2, 3]) or None
    wide = widened(x)
    spread = ops.sqrt(reductions.variance(wide, axes, keepdims=True))
    centred = wide - reductions.mean(wide, axes, keepdims=True)
    return converted(centred / (spread + node.attribute("epsilon", 1e-9)), x.dtype)


@converts("LpNormalization")
def _lp_normalization(node: Node) -> Any:
    if (order := node.attribute("p", 2)) not in (1, 2):
        raise UnsupportedError(f"p must be 1 or 2, got {order}")
    return normalization.lp_normalize(node.input(0), node.attribute("axis", -1), order)


@converts("LRN")
def _local_response_normalization(node: Node) -> Any:
    defaults = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    attributes = {name: node.attribute(name, default) for name, default in defaults.items()}
    return normalization.local_response_norm(node.input(0), node.attribute("size"), **attributes)
