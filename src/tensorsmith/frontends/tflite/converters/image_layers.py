"""TensorFlow Lite's convolutions, pools and resizing."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorsmith.common.errors import ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT32, INT32
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import ceil_divide, larger, normal
from tensorsmith.compiler.ops import pointwise
from tensorsmith.compiler.ops.normalization import local_response_norm
from tensorsmith.compiler.ops.resize import Interpolation, resize
from tensorsmith.compiler.ops.transposed import spread_through
from tensorsmith.compiler.ops.windows import Window
from tensorsmith.frontends.tflite.channels_first import channels_first, channels_last
from tensorsmith.frontends.tflite.step import Step, converts

_SAME, _VALID = 0, 1


def _window(step: Step, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> Window:
    """Padding that keeps the size has its odd element at the end."""
    letters, options = "dhw"[-len(kernel) :], step.operator.options
    strides, dilations = (
        [options.get(f"{name}_{letter}", 1) for letter in letters]
        for name in ("stride", "dilation")
    )
    window = Window.over(tuple(sizes), tuple(kernel), strides, 0, dilations)
    if step["padding"] == _VALID:
        return window
    if step["padding"] != _SAME:
        raise ModelError(f"there is no padding number {step['padding']}")
    totals = [
        larger((ceil_divide(size, stride) - 1) * stride + reach - size, 0)
        for size, stride, reach in zip(sizes, window.strides, window.reach, strict=True)
    ]
    before = tuple(normal(total // 2) for total in totals)
    return replace(window, before=before, after=tuple(normal(n - n // 2) for n in totals))


def _geometry(window: Window, more: Sequence[Dim] = ()) -> dict[str, Any]:
    pads = [*window.before, *window.after]
    pads = [normal(a + b) for a, b in zip(pads, more, strict=True)] if more else pads
    return {"strides": window.strides, "pads": pads, "dilations": window.dilations}


def _unpadded(step: Step, rank: int) -> tuple[Value, list[Dim]]:
    """The input before a PAD, and its pads. A convolution pads for nothing."""
    x, pad = step.tensor(0), step.frame.producers.get(step.tensor(0))
    if pad and pad.name == "PAD":
        source = Step(pad, step.frame, step.frame.operands(pad))
        widths = source.indices(1, 2 * rank)
        is_plain = all(isinstance(width, int) and width >= 0 for width in widths)
        is_alike = source.tensor(0).quantization == x.quantization
        if is_plain and is_alike and not any((*widths[:2], *widths[-2:])):
            return source.input(0, rank), [*widths[2:-2:2], *widths[3:-2:2]]
    return step.input(0, rank), []


# The order in which a file has the axes of weights, by ours: filters, channels and then space.
_WEIGHT_AXES = {
    "CONV_2D": (0, 3, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
}


@converts(*_WEIGHT_AXES)
def _convolution(step: Step) -> Any:
    axes = _WEIGHT_AXES[step.operator.name]
    padded, weight = step.input(0, len(axes)), ops.transpose(step.input(1, len(axes)), axes)
    (x, pads), depth = _unpadded(step, len(axes)), weight.shape[1]
    if not isinstance(channels := x.shape[-1], int):
        if step.operator.name == "DEPTHWISE_CONV_2D":
            channels = weight.shape[0] // max(step["multiplier"], 1)
        else:
            channels = depth
    if not (isinstance(channels, int) and isinstance(depth, int) and depth):
        raise UnsupportedError("the channels of its weights must be known when compiling")
    geometry = _geometry(_window(step, padded.shape[1:-1], weight.shape[2:]), pads)
    bias, groups = step.bias(2, 0, 1), max(channels // depth, 1)
    return channels_last(ops.conv(channels_first(x), weight, bias, groups=groups, **geometry))


def _spread(step: Step, x: Value, weight: Value, bias: Value | None, sizes: Sequence[Dim]) -> Any:
    """The gradient of the convolution that makes `x` of an image of `sizes`."""
    forward = _window(step, sizes, weight.shape[2:])
    window = replace(forward, sizes=x.shape[1:-1])
    result = spread_through(channels_first(x), weight, bias, window, forward.before, sizes, 1)
    return channels_last(result)


@converts("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _transposed(step: Step) -> Any:
    axes = (3, 0, 1, 2) if step.operator.name == "TRANSPOSE_CONV" else (4, 3, 0, 1, 2)
    x, weight = step.input(2, len(axes)), ops.transpose(step.input(1, len(axes)), axes)
    return _spread(step, x, weight, step.bias(3, 2, 1), step.sizes(0, len(axes))[1:-1])


@converts("Convolution2DTransposeBias")
def _mediapipe_transposed(step: Step) -> Any:
    """Its options are a C struct, in which the paddings count from 1."""
    if step.operator.custom.size < struct.calcsize("<3i"):
        raise ModelError("its options are missing")
    padding, across, down = struct.unpack_from("<3i", step.operator.custom.tobytes()[:12])
    options = {"padding": padding - 1, "stride_h": down, "stride_w": across}
    step = replace(step, operator=replace(step.operator, options=options))
    x, weight = step.input(0, 4), ops.transpose(step.input(1, 4), (3, 0, 1, 2))
    window = _window(step, x.shape[1:3], weight.shape[2:])
    same = [
        normal(size * stride) for size, stride in zip(window.sizes, window.strides, strict=True)
    ]
    sizes = same if step["padding"] == _SAME else window.spread()
    return _spread(step, x, weight, step.bias(2, 0, 1), sizes)


@converts("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def _pool(step: Step) -> Any:
    x, kernel = channels_first(step.input(0, 4)), (step["filter_h"], step["filter_w"])
    geometry = _geometry(_window(step, x.shape[2:], kernel))
    if step.operator.name == "L2_POOL_2D":
        return channels_last(pointwise.sqrt(ops.average_pool(x * x, kernel, **geometry)))
    pool = ops.max_pool if step.operator.name == "MAX_POOL_2D" else ops.average_pool
    return channels_last(pool(x, kernel, **geometry))


@converts("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(step: Step) -> Any:
    x, size = channels_first(step.input(0, 4)), 2 * step["radius"] + 1
    alpha = step["alpha"] * size
    return channels_last(local_response_norm(x, size, alpha, step["beta"], step["bias"]))


@converts("RESIZE_BILINEAR")
def _resize_bilinear(step: Step) -> Any:
    places = "half_pixel" if step["half_pixel"] else "asymmetric"
    how = Interpolation("linear", "align_corners" if step["align_corners"] else places)
    return channels_last(resize(channels_first(step.input(0, 4)), step.sizes(1, 2), how))


@converts("RESIZE_NEAREST_NEIGHBOR", moves=slice(1))
def _resize_nearest(step: Step) -> Any:
    """Places are multiplied by a rounded ratio, as in PyTorch, and that decides the ties."""
    x, sizes = step.input(0, 4), step.sizes(1, 2)
    if not step["align_corners"]:
        places = "tf_half_pixel_for_nn" if step["half_pixel"] else "asymmetric"
        how = Interpolation("nearest", places, "floor", like_pytorch=True)
        return channels_last(resize(channels_first(x), sizes, how))
    if step["half_pixel"]:
        raise ShapeError("it cannot both align the corners and take the centres of pixels")
    for axis, size in enumerate(sizes, 1):
        before, after = (
            ops.cast(step.graph.from_elements([n], (), INT32), FLOAT32)
            for n in (x.shape[axis] - 1, larger(size - 1, 1))
        )
        place = step.sizing.arange(0, size, 1, FLOAT32) * (before / after)
        x = ops.gather(x, ops.cast(place + 0.5, INT32), axis)
    return x
