"""ONNX's convolutions, pools and normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsmith import ops
from tensorsmith.errors import ModelError, UnsupportedError
from tensorsmith.frontends.onnx.node import Node, converts
from tensorsmith.ir.expr import Dim
from tensorsmith.ir.sizes import ceil_divide, larger, normal, product
from tensorsmith.ops.validate import normal_axis
from tensorsmith.ops.windows import Window


def _geometry(node: Node, kernel: Sequence[Dim]) -> dict[str, Any]:
    """Strides, dilations and explicit pads, from the attributes that all windows share."""
    strides, dilations = (node.attribute(name, None) or 1 for name in ("strides", "dilations"))
    mode, sizes = node.attribute("auto_pad", "NOTSET"), node.input(0).shape[2:]
    pads = (node.attribute("pads", None) or 0) if mode in ("NOTSET", "") else 0
    if mode in ("SAME_UPPER", "SAME_LOWER") and len(kernel) == len(sizes):
        window = Window.over(sizes, tuple(kernel), strides, 0, dilations)
        totals = [
            larger((ceil_divide(size, stride) - 1) * stride + reach - size, 0)
            for size, stride, reach in zip(sizes, window.strides, window.reach, strict=True)
        ]
        small, big = [normal(t // 2) for t in totals], [normal(t - t // 2) for t in totals]
        pads = small + big if mode == "SAME_UPPER" else big + small
    elif mode not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"auto_pad cannot be {mode!r}")
    return {"strides": strides, "pads": pads, "dilations": dilations}


@converts("Conv")
def _conv(node: Node) -> Any:
    x, weight = node.input(0), node.input(1)
    geometry = _geometry(node, weight.shape[2:])
    return ops.conv(x, weight, node.optional(2), groups=node.attribute("group", 1), **geometry)


def _pool_attributes(node: Node) -> dict[str, Any]:
    kernel = node.attribute("kernel_shape")
    return {
        "kernel": kernel,
        "ceil_mode": bool(node.attribute("ceil_mode", 0)),
        **_geometry(node, kernel),
    }


@converts("MaxPool")
def _max_pool(node: Node) -> Any:
    return ops.max_pool(node.input(0), **_pool_attributes(node))


@converts("AveragePool")
def _average_pool(node: Node) -> Any:
    include = bool(node.attribute("count_include_pad", 0))
    return ops.average_pool(node.input(0), count_include_pad=include, **_pool_attributes(node))


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Any:
    reduction = ops.mean if node.proto.op_type == "GlobalAveragePool" else ops.max
    return reduction(node.input(0), list(range(2, node.input(0).ndim)), keepdims=True)


@converts("BatchNormalization")
def _batch_normalization(node: Node) -> Any:
    if node.attribute("training_mode", 0) or not node.attribute("spatial", 1):
        raise UnsupportedError("only inference with statistics per channel is supported")
    return ops.batch_norm(*map(node.input, range(5)), epsilon=node.attribute("epsilon", 1e-5))


@converts("Dropout")
def _dropout(node: Node) -> Any:
    if (training := node.known(2)) is not None and training.any():
        raise UnsupportedError("training mode is not supported")
    return node.input(0)


@converts("Softmax")
def _softmax(node: Node) -> Any:
    x = node.input(0)
    if node.opset >= 13:
        return ops.softmax(x, node.attribute("axis", -1))
    # Before opset 13 it spans all the axes from `axis` on.
    axis = normal_axis(node.attribute("axis", 1), x.ndim)
    rows = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return ops.reshape(ops.softmax(rows), x.shape)
