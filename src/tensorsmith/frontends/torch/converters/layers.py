"""Convolutions, pools, normalisations, attention and resampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorsmith.errors import UnsupportedError
from tensorsmith.frontends.torch.call import Call, converts, refuse_training
from tensorsmith.graph.graph import Value
from tensorsmith.ir.build import as_index, cast
from tensorsmith.ir.expr import Dim, Expr
from tensorsmith.ops import normalization, pooling
from tensorsmith.ops.attention import attention
from tensorsmith.ops.convolution import conv
from tensorsmith.ops.movement import reshape
from tensorsmith.ops.precision import working_dtype
from tensorsmith.ops.resize import Interpolation, resize
from tensorsmith.ops.sampling import grid_sample
from tensorsmith.ops.transposed import conv_transpose

Ints = Sequence[int]


def _per_axis(values: Ints, rank: int) -> tuple[int, ...]:
    return tuple(values) * (rank if len(values) == 1 else 1)


@converts("convolution")
def _convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Any:
    each = partial(_per_axis, rank=x.ndim - 2)
    options: dict[str, Any] = {
        "strides": each(stride),
        "pads": each(padding),
        "dilations": each(dilation),
        "groups": groups,
    }
    if transposed:
        return conv_transpose(x, weight, bias, output_padding=each(output_padding), **options)
    return conv(x, weight, bias, **options)


def _batched(x: Value, rank: int) -> Any:
    """PyTorch's pools also take one sample without a batch axis."""
    return x if x.ndim == rank + 2 else reshape(x, (1, *x.shape))


def _like(x: Value, result: Value) -> Any:
    return result if result.ndim == x.ndim else reshape(result, result.shape[1:])


def _window(rank: int, kernel: Ints, stride: Ints, padding: Ints, ceil: bool) -> dict[str, Any]:
    return {
        "kernel": _per_axis(kernel, rank),
        "strides": _per_axis(stride or kernel, rank),
        "pads": _per_axis(padding, rank),
        "ceil_mode": ceil,
    }


def _max_pool(
    rank: int,
    call: Call,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Any:
    window = _window(rank, kernel, stride, padding, ceil_mode)
    window["dilations"] = _per_axis(dilation, rank)
    maxima = pooling.max_pool(batch := _batched(x, rank), **window)
    indices = call.uses(1) and _like(x, pooling.max_pool_indices(batch, maxima, **window))
    return _like(x, maxima), indices


def _average_pool(
    rank: int,
    call: Call,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    if divisor is not None:
        raise UnsupportedError("divisor_override is not supported")
    window = _window(rank, kernel, stride, padding, ceil_mode)
    batch = _batched(x, rank)
    return _like(x, pooling.average_pool(batch, count_include_pad=count_include_pad, **window))


for _rank in (1, 2, 3):
    converts(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))


@converts("adaptive_avg_pool1d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average_pool(call: Call, x: Value, sizes: Sequence[Dim]) -> Any:
    return _like(x, pooling.adaptive_average_pool(_batched(x, len(sizes)), call.shape(sizes)))


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(call: Call, x: Value, sizes: Sequence[Dim]) -> Any:
    maxima = pooling.adaptive_max_pool(batch := _batched(x, len(sizes)), call.shape(sizes))
    indices = call.uses(1) and _like(x, pooling.adaptive_max_pool_indices(batch, maxima))
    return _like(x, maxima), indices


@converts("layer_norm")
def _layer_norm(
    call: Call,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-5,
    *_: Any,
) -> Any:
    return normalization.layer_norm(x, weight, bias, list(range(-len(shape), 0)), epsilon)


@converts("native_layer_norm")
def _native_layer_norm(call: Call, *arguments: Any) -> Any:
    return _layer_norm(call, *arguments), None, None


@converts("rms_norm")
def _rms_norm(
    call: Call,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None = None,
    epsilon: float | None = None,
) -> Any:
    epsilon = float(np.finfo(working_dtype(x.dtype).numpy).eps) if epsilon is None else epsilon
    return normalization.rms_norm(x, weight, list(range(-len(shape), 0)), epsilon)


@converts("native_group_norm")
def _group_norm(call: Call, x: Value, weight: Value, bias: Value, *rest: Any) -> Any:
    *_sizes, groups, epsilon = rest
    return normalization.group_norm(x, weight, bias, groups, epsilon), None, None


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> Any:
    ones = np.ones(np.array(mean.shape), mean.dtype.numpy)
    scale, shift = weight or ones, bias or 0 * ones
    return normalization.batch_norm(x, scale, shift, mean, variance, epsilon), None, None


@converts("_native_batch_norm_legit.no_stats")
def _batch_norm_of_batch(
    call: Call, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> Any:
    """Instance normalisation comes as this, with the samples laid out as channels."""
    shape = (-1, *[1] * (x.ndim - 2))
    scale, shift = (vector and reshape(vector, shape) for vector in (weight, bias))
    return normalization.layer_norm(x, scale, shift, [0, *range(2, x.ndim)], rest[-1]), None, None


@converts("native_dropout")
def _dropout(call: Call, x: Value, probability: float, train: bool | None) -> Any:
    if probability and train is not False:
        refuse_training("dropout")
    return x, None


@converts("scaled_dot_product_attention")
def _attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | Expr | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout:
        refuse_training("the dropout of attention")
    if isinstance(scale, Expr):
        query, scale = query * call.tensor(scale), 1.0
    return attention(query, key, value, mask, scale=scale, causal=causal)


@converts("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(call: Call, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Any:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return grid_sample(x, grid, modes[mode], paddings[padding], corners)


def _upsample(how: Interpolation, call: Call, x: Value, sizes: Sequence[Dim], *scales: Any) -> Any:
    if any(isinstance(scale, Expr) for scale in scales):
        raise UnsupportedError("the scale factor must be a constant")
    given = [scale if scale and scale > 0 else None for scale in scales]
    return resize(x, call.shape(sizes), how, scales=given + [None] * (len(sizes) - len(given)))


def _interpolate(
    how: Interpolation, call: Call, x: Value, sizes: Sequence[Dim], corners: bool, *scales: Any
) -> Any:
    if corners:
        return _upsample(replace(how, coordinates="align_corners"), call, x, sizes)
    return _upsample(how, call, x, sizes, *scales)


def _by_size_or_scale(convert: Callable[..., Any], call: Call, x: Value, *arguments: Any) -> Any:
    sizes, *options, scales = arguments
    if sizes is None:
        pairs = zip(x.shape[2:], scales, strict=True)
        sizes = [_scaled(size, scale) for size, scale in pairs]
    return convert(call, x, sizes, *options, *(scales or ()))


def _scaled(size: Dim, scale: float) -> Dim:
    """As PyTorch rounds it: down, after a product of doubles."""
    if isinstance(size, int):
        return int(size * scale)
    top, bottom = float(scale).as_integer_ratio()
    if bottom <= 1024:
        return size * top // bottom
    return as_index(cast("int64", cast("float64", size) * scale))


_NEAREST = Interpolation("nearest", "asymmetric", "floor", reciprocal=True)
_LINEAR = Interpolation("linear", reciprocal=True)
_SMOOTH = replace(_LINEAR, antialias=True, exclude_outside=True, cubic_coefficient=-0.5)
_EXACT = replace(_NEAREST, coordinates="tf_half_pixel_for_nn")
_RESAMPLING = {
    **{f"upsample_nearest{rank}d": partial(_upsample, _NEAREST) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_upsample, _EXACT) for rank in (1, 2, 3)},
    "upsample_linear1d": partial(_interpolate, _LINEAR),
    "upsample_bilinear2d": partial(_interpolate, _LINEAR),
    "upsample_trilinear3d": partial(_interpolate, _LINEAR),
    "upsample_bicubic2d": partial(_interpolate, replace(_LINEAR, mode="cubic")),
    "_upsample_bilinear2d_aa": partial(_interpolate, _SMOOTH),
    "_upsample_bicubic2d_aa": partial(_interpolate, replace(_SMOOTH, mode="cubic")),
}
for _name, _converter in _RESAMPLING.items():
    converts(_name)(_converter)
    converts(f"{_name}.vec")(partial(_by_size_or_scale, _converter))
