"""MXNet's layers. An attribute that is left out has the default of MXNet 1.9."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsmith.common.errors import ShapeError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import ceil_divide, different_size, format_shape, same_size
from tensorsmith.compiler.ops import normalization, pooling
from tensorsmith.compiler.ops.resize import Interpolation, resize
from tensorsmith.compiler.ops.transposed import conv_transpose
from tensorsmith.compiler.ops.validate import normal_axis, per_axis, require_rank
from tensorsmith.frontends.mxnet.converters.rearranging import flattened, swapped
from tensorsmith.frontends.mxnet.symbol_node import Node, converts


def _geometry(node: Node) -> dict[str, Any]:
    node.choice("layout", dict.fromkeys(("NCW", "NCHW", "NCDHW")), "NCHW")
    return {"strides": node.integers("stride", 1), "pads": node.integers("pad", 0)}


def _require_stated(node: Node, name: str, sizes: Sequence[Dim]) -> None:
    """The weight has `sizes`, so the attribute adds nothing unless the files do not belong."""
    stated = node.integers(name, sizes)
    if len(stated) != len(sizes) or any(map(different_size, stated, sizes)):
        shapes = format_shape(stated), format_shape(sizes)
        raise ShapeError("{} is {}, but the weight has {}".format(name, *shapes))


def _filtering(node: Node, *, no_bias: bool) -> dict[str, Any]:
    _require_stated(node, "kernel", node.input(1).shape[2:])
    return {
        "x": node.input(0),
        "weight": node.input(1),
        "bias": None if node.flag("no_bias", no_bias) else node.input(2),
        "dilations": node.integers("dilate", 1),
        "groups": node.integer("num_group", 1),
        **_geometry(node),
    }


@converts("Convolution", "Convolution_v1")
def _convolution(node: Node) -> Any:
    _require_stated(node, "num_filter", node.input(1).shape[:1])
    return ops.conv(**_filtering(node, no_bias=False))


@converts("Deconvolution")
def _deconvolution(node: Node) -> Any:
    if any(node.integers("target_shape", [])):
        raise UnsupportedError("target_shape is not supported", hint="give pad and adj")
    return conv_transpose(**_filtering(node, no_bias=True), output_padding=node.integers("adj", 0))


@converts("FullyConnected")
def _fully_connected(node: Node) -> Any:
    x = flattened(node.input(0)) if node.flag("flatten", True) else node.input(0)
    _require_stated(node, "num_hidden", node.input(1).shape[:1])
    product = x @ ops.transpose(node.input(1))
    return product if node.flag("no_bias") else product + node.input(2)


@converts("Pooling")
def _pooling(node: Node) -> Any:
    x, geometry = node.input(0), _geometry(node)
    require_rank(x, "the input", 3, math.inf)
    if node.flag("global_pool"):
        reduce = node.choice("pool_type", {"max": ops.max, "avg": ops.mean, "sum": ops.sum}, "max")
        return reduce(x, list(range(2, x.ndim)), keepdims=True)
    is_average = node.choice("pool_type", {"max": False, "avg": True}, "max")
    is_full = node.choice("pooling_convention", {"valid": False, "full": True}, "valid")
    window = {"kernel": node.integers("kernel"), "ceil_mode": is_full, **geometry}
    if is_average:
        y = ops.average_pool(x, count_include_pad=node.flag("count_include_pad", True), **window)
    else:
        y = ops.max_pool(x, **window)
    if is_full:
        _refuse_empty_windows(x, y, window)
    return y


def _refuse_empty_windows(x: Value, y: Value, window: dict[str, Any]) -> None:
    """Rounding up, MXNet keeps a last window that holds no element, and our pools drop it."""
    numbers = (
        per_axis(window[name], x.ndim - 2, name, 0) for name in ("kernel", "strides", "pads")
    )
    for size, count, kernel, stride, pad in zip(x.shape[2:], y.shape[2:], *numbers, strict=True):
        theirs = ceil_divide(size + 2 * pad - kernel, stride) + 1
        if stride + pad > kernel and not same_size(count, theirs):
            raise UnsupportedError("its last window may lie wholly outside the input")


@converts("_contrib_AdaptiveAvgPooling2D")
def _adaptive_pooling(node: Node) -> Any:
    sizes = node.integers("output_size", [1])
    return pooling.adaptive_average_pool(node.input(0), [sizes[0], sizes[-1]])


@converts("UpSampling")
def _up_sampling(node: Node) -> Any:
    how = node.choice("sample_type", {"nearest": Interpolation("nearest", "asymmetric", "floor")})
    if len(node.inputs) > 1:
        raise UnsupportedError("it has several inputs", hint="enlarge each, then join them")
    x = node.input(0)
    return resize(x, [size * node.integer("scale") for size in x.shape[2:]], how)


@converts("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm")
def _batch_norm(node: Node) -> Any:
    x, gamma, beta, mean, variance = map(node.input, range(5))
    axis = node.integer("axis", 1)
    if node.flag("fix_gamma", True):
        gamma = gamma.graph.constant(np.ones(gamma.shape, gamma.dtype.numpy))
    y = ops.batch_norm(swapped(x, 1, axis), gamma, beta, mean, variance, node.real("eps", 1e-3))
    return swapped(y, 1, axis)


@converts("InstanceNorm")
def _instance_norm(node: Node) -> Any:
    return normalization.group_norm(*map(node.input, range(3)), epsilon=node.real("eps", 1e-3))


@converts("LayerNorm")
def _layer_norm(node: Node) -> Any:
    x = node.input(0)
    axis = normal_axis(node.integer("axis", -1), x.ndim)
    along = [-1] + [1] * (x.ndim - 1 - axis)
    gamma, beta = (ops.reshape(node.input(at), along) for at in (1, 2))
    return normalization.layer_norm(x, gamma, beta, axis, node.real("eps", 1e-5))


@converts("LRN")
def _local_response_norm(node: Node) -> Any:
    numbers = node.real("alpha", 1e-4), node.real("beta", 0.75), node.real("knorm", 2.0)
    return normalization.local_response_norm(node.input(0), node.integer("nsize"), *numbers)


@converts("L2Normalization")
def _l2_normalization(node: Node) -> Any:
    x = node.input(0)
    axes = list(range(x.ndim))
    modes = {"instance": axes[1:], "channel": axes[1:2], "spatial": axes[2:]}
    squares = ops.sum(x * x, node.choice("mode", modes, "instance"), keepdims=True)
    return x / ops.sqrt(squares + node.real("eps", 1e-10))


@converts("Dropout")
def _dropout(node: Node) -> Any:
    return node.choice("mode", {"training": node.input(0)}, "training")


def _softmax_operands(node: Node) -> tuple[Value, int]:
    node.refuse("use_length")
    x = ops.cast(node.input(0), node.text("dtype", node.input(0).dtype))
    temperature = node.real("temperature", 1.0)
    return x if temperature == 1 else x / temperature, node.integer("axis", -1)


@converts("softmax")
def _softmax(node: Node) -> Any:
    return ops.softmax(*_softmax_operands(node))


@converts("log_softmax")
def _log_softmax(node: Node) -> Any:
    return normalization.log_softmax(*_softmax_operands(node))


@converts("SoftmaxActivation")
def _softmax_activation(node: Node) -> Any:
    x = node.input(0)
    modes = {"instance": list(range(1, x.ndim)), "channel": [1]}
    return ops.softmax(x, node.choice("mode", modes, "instance"))


@converts("SoftmaxOutput", "Softmax")
def _softmax_output(node: Node) -> Any:
    x = node.input(0)
    if node.flag("multi_output"):
        return ops.softmax(x, 1)
    return ops.softmax(x, -1 if node.flag("preserve_shape") else list(range(1, x.ndim)))
