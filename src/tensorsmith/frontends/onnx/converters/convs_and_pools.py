"""ONNX's convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorsmith.common.errors import ModelError, ShapeError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import ceil_divide, different_size, format_shape, larger, normal
from tensorsmith.compiler.ops import pooling
from tensorsmith.compiler.ops.causal import causal_conv
from tensorsmith.compiler.ops.expect import require_choice
from tensorsmith.compiler.ops.transposed import conv_transpose, fold_blocks, spread_through
from tensorsmith.compiler.ops.validate import per_axis, require_rank
from tensorsmith.compiler.ops.windows import Window
from tensorsmith.frontends.onnx.node import Node, converts

_SAME = ("SAME_UPPER", "SAME_LOWER")


def _auto_pad(node: Node) -> str:
    mode: str = node.attribute("auto_pad", "") or "NOTSET"
    if mode not in ("NOTSET", "VALID", *_SAME):
        raise ModelError(f"auto_pad cannot be {mode!r}")
    return mode


def stated_geometry(node: Node) -> dict[str, Any]:
    """Strides, dilations and pads as the attributes give them, which all windows share."""
    strides, dilations = (node.attribute(name, None) or 1 for name in ("strides", "dilations"))
    pads = (node.attribute("pads", None) or 0) if _auto_pad(node) == "NOTSET" else 0
    return {"strides": strides, "pads": pads, "dilations": dilations}


def _geometry(node: Node, kernel: Sequence[Dim]) -> dict[str, Any]:
    """`stated_geometry`, with the pads that `auto_pad` asks for."""
    geometry, sizes = stated_geometry(node), node.input(0).shape[2:]
    if _auto_pad(node) in _SAME and len(kernel) == len(sizes):
        window = Window.over(sizes, tuple(kernel), **geometry)
        totals = [
            larger((ceil_divide(size, stride) - 1) * stride + reach - size, 0)
            for size, stride, reach in zip(sizes, window.strides, window.reach, strict=True)
        ]
        starts = _starts(node, totals)
        geometry["pads"] = starts + [normal(t - s) for t, s in zip(totals, starts, strict=True)]
    return geometry


def _starts(node: Node, totals: Sequence[Dim]) -> list[Dim]:
    """The part of each padding that goes before its axis."""
    upper = _auto_pad(node) == "SAME_UPPER"
    return [normal(total // 2 if upper else total - total // 2) for total in totals]


def _kernel(node: Node, weight: Value) -> Sequence[Dim]:
    """The spatial sizes of a convolution's weight."""
    require_rank(node.input(0), "the input", 3, math.inf)
    require_rank(weight, "the weight", node.input(0).ndim)
    kernel = weight.shape[2:]
    stated = node.attribute("kernel_shape", None) or kernel
    if len(stated) != len(kernel) or any(map(different_size, stated, kernel)):
        shapes = format_shape(stated), format_shape(kernel)
        raise ShapeError("kernel_shape is {}, but the weight's kernel is {}".format(*shapes))
    return kernel


def convolution_attributes(node: Node, weight: Value) -> dict[str, Any]:
    """The keyword arguments of `conv`, for a node whose first input is the image."""
    return {"groups": node.attribute("group", 1), **_geometry(node, _kernel(node, weight))}


@converts("Conv")
def _conv(node: Node) -> Any:
    x, weight = node.input(0), node.input(1)
    return ops.conv(x, weight, node.optional(2), **convolution_attributes(node, weight))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Any:
    x, weight, bias = node.input(0), node.input(1), node.optional(2)
    kernel, geometry = _kernel(node, weight), stated_geometry(node)
    groups = node.attribute("group", 1)
    extra = per_axis(node.attribute("output_padding", None) or 0, len(kernel), "output_padding", 0)
    sizes = node.attribute("output_shape", None)
    if not sizes and _auto_pad(node) not in _SAME:
        return conv_transpose(x, weight, bias, groups=groups, output_padding=extra, **geometry)
    window = Window.over(x.shape[2:], tuple(kernel), **geometry)
    if sizes:
        sizes = per_axis(sizes[2:] if len(sizes) == x.ndim else sizes, len(kernel), "output_shape")
    else:
        sizes = [normal(n * step) for n, step in zip(window.sizes, window.strides, strict=True)]
    axes = zip(window.spread(), extra, sizes, strict=True)
    totals = [larger(spread + more - size, 0) for spread, more, size in axes]
    return spread_through(x, weight, bias, window, _starts(node, totals), sizes, groups)


def _pool_attributes(node: Node) -> dict[str, Any]:
    kernel = node.attribute("kernel_shape")
    return {
        "kernel": kernel,
        "ceil_mode": node.flag("ceil_mode"),
        **_geometry(node, kernel),
    }


@converts("MaxPool")
def _max_pool(node: Node) -> Any:
    x, attributes = node.input(0), _pool_attributes(node)
    maxima = ops.max_pool(x, **attributes)
    if not any(node.proto.output[1:]):
        return maxima
    indices = pooling.max_pool_indices(x, maxima, **attributes)
    column_major = node.flag("storage_order")
    return maxima, pooling.plane_to_flat(indices, x.shape[2:], column_major)


@converts("AveragePool")
def _average_pool(node: Node) -> Any:
    include = node.flag("count_include_pad")
    return ops.average_pool(node.input(0), count_include_pad=include, **_pool_attributes(node))


@converts("LpPool")
def _lp_pool(node: Node) -> Any:
    return pooling.lp_pool(node.input(0), p=node.attribute("p", 2), **_pool_attributes(node))


@converts("GlobalLpPool")
def _global_lp_pool(node: Node) -> Any:
    return pooling.lp_pool(node.input(0), p=node.attribute("p", 2))


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Any:
    reduction = ops.mean if node.proto.op_type == "GlobalAveragePool" else ops.max
    return reduction(node.input(0), list(range(2, node.input(0).ndim)), keepdims=True)


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Any:
    x, indices = node.input(0), node.input(1)
    if node.optional(2) is not None:
        return pooling.max_unpool(x, indices, node.sizes(2))
    kernel = per_axis(node.attribute("kernel_shape"), x.ndim - 2, "the kernel")
    window = Window.over(x.shape[2:], kernel, **stated_geometry(node))
    return pooling.max_unpool(x, indices, (*x.shape[:2], *window.cropped_spread()))


@converts("Col2Im")
def _col2im(node: Node) -> Any:
    return fold_blocks(node.input(0), node.sizes(1), node.sizes(2), **stated_geometry(node))


@converts("CausalConvWithState")
def _causal_conv(node: Node) -> Any:
    activation = node.attribute("activation", "none")
    require_choice(activation, ("none", "silu", "swish"), "the activation")
    x, weight, dilation = node.input(0), node.input(1), node.attribute("dilation", 1)
    y, state = causal_conv(x, weight, node.optional(2), node.optional(3), dilation)
    return y if activation == "none" else y * ops.sigmoid(y), state
