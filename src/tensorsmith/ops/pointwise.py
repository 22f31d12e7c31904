"""Operators on single elements. Their operands broadcast, and may be Python numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorsmith.ir import build
from tensorsmith.ir.expr import Expr
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.broadcasting import elementwise
from tensorsmith.ops.operator import operator
from tensorsmith.ops.validate import common_dtype, require_float


def _arithmetic(name: str, function: Callable[..., Any], *operands: Tensor | float) -> Tensor:
    common_dtype(*operands)
    return elementwise(name, function, *operands)


def _real(name: str, function: Callable[[Expr], Expr], x: Tensor) -> Tensor:
    require_float(x)
    return elementwise(name, function, x)


@operator
def add(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a + b`."""
    return _arithmetic("add", lambda x, y: x + y, a, b)


@operator
def subtract(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a - b`."""
    return _arithmetic("subtract", lambda x, y: x - y, a, b)


@operator
def multiply(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a * b`."""
    return _arithmetic("multiply", lambda x, y: x * y, a, b)


@operator
def divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """`a / b`. Integers round toward zero."""
    return _arithmetic("divide", lambda x, y: build.binary("/", x, y), a, b)


@operator
def maximum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """The larger of `a` and `b`, or NaN if either is."""
    return _arithmetic("maximum", build.maximum, a, b)


@operator
def minimum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """The smaller of `a` and `b`, or NaN if either is."""
    return _arithmetic("minimum", build.minimum, a, b)


@operator
def negative(x: Tensor) -> Tensor:
    """`-x`."""
    return elementwise("negative", lambda v: -v, x)


@operator
def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` converted to `dtype`. Floats round toward zero and saturate, and NaN becomes 0."""
    return elementwise("cast", lambda v: build.cast(dtype, v), x)


@operator
def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return _real("sqrt", lambda v: build.call("sqrt", v), x)


@operator
def exp(x: Tensor) -> Tensor:
    """`e` to the power of `x`."""
    return _real("exp", lambda v: build.call("exp", v), x)


@operator
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _real("tanh", lambda v: build.call("tanh", v), x)


@operator
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _real("sigmoid", lambda v: 1 / (1 + build.call("exp", -v)), x)


@operator
def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. NaN stays NaN."""
    return elementwise("relu", lambda v: build.maximum(v, 0), x)
