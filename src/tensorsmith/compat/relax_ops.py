"""Relax's operators, with its names and defaults for the attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorsmith import ops
from tensorsmith.compat.relax import Call, Expr
from tensorsmith.errors import UnsupportedError
from tensorsmith.ops.windows import Steps


def deferred(operator: Callable[..., Any]) -> Callable[..., Call]:
    """An operator of `ts.ops`, or a plugin, for expressions. Attributes go by keyword."""
    return lambda *operands, **attributes: Call(partial(operator, **attributes), operands)


add = deferred(ops.add)
divide = deferred(ops.divide)
matmul = deferred(ops.matmul)
multiply = deferred(ops.multiply)
relu = deferred(ops.relu)
subtract = deferred(ops.subtract)


def reshape(x: Expr, shape: Sequence[int]) -> Call:
    return deferred(ops.reshape)(x, shape=shape)


def softmax(data: Expr, axis: int = -1) -> Call:
    return deferred(ops.softmax)(data, axis=axis)


def conv2d(
    data: Expr,
    weight: Expr,
    strides: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
    data_layout: str = "NCHW",
    kernel_layout: str = "OIHW",
) -> Call:
    _require_layout(data_layout, "NCHW")
    _require_layout(kernel_layout, "OIHW")
    window = {"strides": strides, "pads": padding, "dilations": dilation}
    return deferred(ops.conv)(data, weight, groups=groups, **window)


def max_pool2d(
    data: Expr,
    pool_size: Steps = 1,
    strides: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
    *,
    layout: str = "NCHW",
) -> Call:
    _require_layout(layout, "NCHW")
    window = {"strides": strides, "pads": padding, "dilations": dilation}
    return deferred(ops.max_pool)(data, kernel=pool_size, ceil_mode=ceil_mode, **window)


def _require_layout(layout: str, wanted: str) -> None:
    if layout != wanted:
        hint = f"use {wanted}: the compiler chooses how tensors are stored"
        raise UnsupportedError(f"the layout {layout!r} is not supported", hint=hint)
