"""Convolutions, pools, normalisations and attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ops import activations, normalization, pointwise, pooling, reductions
from tensorsmith.compiler.ops.attention import attention
from tensorsmith.compiler.ops.convolution import conv
from tensorsmith.compiler.ops.movement import reshape
from tensorsmith.compiler.ops.precision import widened, working_dtype
from tensorsmith.compiler.ops.transposed import conv_transpose
from tensorsmith.frontends.torch.call import Call, converts, refuse_training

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
    window = _window(rank, kernel, stride, padding, ceil_mode)
    batch = _batched(x, rank)
    if divisor is not None:
        return _like(x, pooling.sum_pool(widened(batch), **window) / divisor)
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


def _statistics(x: Value, axes: Sequence[int], epsilon: float, keep: bool = False) -> Any:
    """The mean and the inverse deviation, which the norms give for their backward passes."""
    variance = reductions.variance(widened(x), axes, keep)
    return reductions.mean(widened(x), axes, keep), pointwise.rsqrt(variance + epsilon)


@converts("native_layer_norm")
def _native_layer_norm(call: Call, x: Value, shape: Sequence[Dim], *rest: Any) -> Any:
    axes = list(range(-len(shape), 0))
    return _layer_norm(call, x, shape, *rest), *_statistics(x, axes, rest[-1], keep=True)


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
    rows = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    statistics = _statistics(rows, list(range(2, rows.ndim)), epsilon)
    return normalization.group_norm(x, weight, bias, groups, epsilon), *statistics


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
    empty = call.graph.constant(ones[:0])
    return normalization.batch_norm(x, scale, shift, mean, variance, epsilon), empty, empty


@converts("_native_batch_norm_legit.no_stats")
def _batch_norm_of_batch(
    call: Call, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> Any:
    """Instance normalisation comes as this, with the samples laid out as channels."""
    shape = (-1, *[1] * (x.ndim - 2))
    scale, shift = (vector and reshape(vector, shape) for vector in (weight, bias))
    axes, epsilon = [0, *range(2, x.ndim)], rest[-1]
    return normalization.layer_norm(x, scale, shift, axes, epsilon), *_statistics(x, axes, epsilon)


@converts("native_dropout")
def _dropout(call: Call, x: Value, probability: float, train: bool | None) -> Any:
    if probability and train is not False:
        refuse_training("dropout")
    return x, None


@converts("rrelu_with_noise_functional")
def _random_relu(
    call: Call, x: Value, noise: Value, low: float = 1 / 8, high: float = 1 / 3, train: bool = False
) -> Any:
    if train:
        refuse_training("RReLU")
    return activations.leaky_relu(x, (low + high) / 2), noise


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
