"""The operators of models that were quantised with PT2E, or trained with fake quantisation."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import torch

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.graph.passes.constants import constant_value
from tensorsmith.compiler.ir.dtype import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, DType
from tensorsmith.compiler.ir.sizes import product, same_size
from tensorsmith.compiler.ops.precision import widened
from tensorsmith.compiler.ops.validate import normal_axis
from tensorsmith.frontends.torch.call import Call, Operand, converts
from tensorsmith.frontends.torch.observers import refuse_observing

# A .pt2 file loads only if the operators in it are defined.
import_module("torch.ao.quantization.fx._decomposed")
_PT2E = "quantized_decomposed::"


def _follows_product(x: Value) -> bool:
    while (node := x.producer) and node.inputs and not x.is_constant:
        if node.operator in (ops.conv, ops.matmul):
            return True
        x = node.inputs[0]
    return False


def _along(table: Value, x: Value, axis: int) -> Any:
    if same_size(product(table.shape), 1):
        return ops.reshape(table, ())
    return ops.reshape(table, (-1, *[1] * (x.ndim - 1 - normal_axis(axis, x.ndim))))


def _levels(
    call: Call, x: Value, scale: Value, zero: Operand, axis: int, ends: Any, dtype: DType
) -> Any:
    """PyTorch multiplies by the inverse of the scale, which may round otherwise than dividing.
    Sums of products have no exact digits to keep, and the passes to integers know the division."""
    x, zero = widened(x), call.tensor(zero, dtype)
    if _follows_product(x):
        levels = ops.quantize(x, call.tensor(scale, x.dtype), zero, dtype, axis)
    else:
        inverse = call.tensor(1 / _along(scale, x, axis), x.dtype)
        levels = ops.quantize(x * inverse, None, zero, dtype, axis)
    if all(isinstance(end, int) for end in ends) and tuple(ends) == dtype.limits:
        return levels
    return ops.clip(levels, *(call.tensor(end, dtype) for end in ends))


def _overloads(name: str) -> list[str]:
    return [f"{_PT2E}{name}.{overload}" for overload in ("default", "tensor", "tensor2")]


@converts(*_overloads("quantize_per_tensor"))
def _quantize(call: Call, x: Value, scale: Operand, zero: Operand, *rest: Any) -> Any:
    return _levels(call, x, call.tensor(scale, FLOAT64), zero, 0, rest[:2], call.dtype)


@converts(f"{_PT2E}quantize_per_channel")
def _quantize_channels(call: Call, x: Value, scale: Value, zero: Value, *rest: Any) -> Any:
    x = call.tensor(x, FLOAT64) if scale.dtype is FLOAT64 else x
    return _levels(call, x, scale, zero, rest[0], rest[1:3], call.dtype)


@converts(f"{_PT2E}dequantize_per_channel")
def _dequantize_channels(
    call: Call, x: Value, scale: Operand, zero: Operand | None, axis: int, *_: Any, **__: Any
) -> Any:
    zero_point = None if zero is None else call.tensor(zero, x.dtype)
    return ops.dequantize(x, call.tensor(scale, FLOAT32), zero_point, axis)


@converts(*_overloads("dequantize_per_tensor"))
def _dequantize(call: Call, x: Value, scale: Operand, zero: Operand, *_: Any, **__: Any) -> Any:
    return _dequantize_channels(call, x, scale, zero, 0)


def _choose(
    symmetric: bool, call: Call, x: Value, low: int, high: int, least: float, dtype: torch.dtype
) -> Any:
    flat = ops.reshape(widened(x), (-1,))
    bottom, top = ops.minimum(ops.min(flat, 0, True), 0), ops.maximum(ops.max(flat, 0, True), 0)
    span = 2 * ops.maximum(-bottom, top) if symmetric else top - bottom
    scale = ops.maximum(span / (high - low), least)
    if symmetric:
        zero = ops.reshape(call.tensor(128 * (dtype is torch.uint8)), (1,))
    else:
        zero = ops.clip(low - ops.round(bottom / scale), low, high)
    return call.tensor(scale), call.tensor(zero, INT64)


converts(f"{_PT2E}choose_qparams.tensor")(partial(_choose, False))
converts(f"{_PT2E}choose_qparams_symmetric.tensor")(partial(_choose, True))


@converts("fake_quantize_per_channel_affine", f"{_PT2E}fake_quant_per_channel")
def _fake_quantize_channels(
    call: Call, x: Value, scale: Operand, zero: Operand, axis: int, low: int, high: int
) -> Any:
    scale = call.tensor(scale, FLOAT32)
    if isinstance(zero, Value) and zero.dtype.is_float:
        step, shift = _along(scale, x, axis), _along(call.tensor(zero, FLOAT32), x, axis)
        levels = ops.round(call.tensor(x, FLOAT32) * (1 / step) + shift)
        return (ops.clip(levels, low, high) - shift) * step
    dtype = next(t for t in (UINT8, INT8, INT32) if t.limits[0] <= low and high <= t.limits[1])
    levels = _levels(call, x, scale, zero, axis, (low, high), dtype)
    return _dequantize_channels(call, levels, scale, zero, axis)


@converts("fake_quantize_per_tensor_affine", "fake_quantize_per_tensor_affine.tensor_qparams")
def _fake_quantize(call: Call, x: Value, scale: Operand, zero: Operand, low: int, high: int) -> Any:
    return _fake_quantize_channels(call, x, scale, call.tensor(zero, INT32), 0, low, high)


@converts("_fake_quantize_learnable_per_channel_affine")
def _learned_channels(call: Call, x: Value, scale: Value, zero: Value, *rest: Any) -> Any:
    axis, low, high = rest[:3]
    whole = call.tensor(ops.clip(ops.round(zero), low, high), INT32)
    return _fake_quantize_channels(call, x, scale, whole, axis, low, high)


@converts("_fake_quantize_learnable_per_tensor_affine")
def _learned(call: Call, x: Value, scale: Value, zero: Value, *rest: Any) -> Any:
    return _learned_channels(call, x, scale, zero, 0, *rest)


@converts("tensorsmith::observed_fake_quant")
def _observed(call: Call, x: Value, *arguments: Any) -> Any:
    """The scale follows from the range that was observed, which eager works out in every call."""
    arrays = list(map(constant_value, arguments[:6]))
    if any(array is None for array in arrays):
        raise UnsupportedError("its switches and its range must be the model's own buffers")
    observes, quantizes, least, *_, scale, zero = state = list(map(torch.tensor, arrays))
    if observes.any():
        refuse_observing()
    if not quantizes.any():
        return x
    _, low, high, axis, *flags = arguments[6:]
    sample = torch.zeros(least.numel(), 1)
    torch.ops.aten.fused_moving_avg_obs_fake_quant(sample, *state, 0.0, low, high, 0, *flags)
    tables = (call.graph.constant(table.numpy()) for table in (scale, zero))
    return _fake_quantize_channels(call, x, *tables, axis, low, high)
