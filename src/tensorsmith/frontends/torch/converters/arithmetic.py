"""Elementwise operators, reductions and products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorsmith.frontends.torch.call import Call, Operand, converts
from tensorsmith.graph.graph import Value
from tensorsmith.ir.dtype import BOOL, UINT8
from tensorsmith.ops import activations, logic, normalization, pointwise, reductions, scans
from tensorsmith.ops.einsum import einsum
from tensorsmith.ops.movement import reshape, transpose
from tensorsmith.ops.precision import working_dtype
from tensorsmith.ops.products import matmul

Dims = int | Sequence[int] | None


def _operands(call: Call, *operands: Operand) -> list[Value]:
    """`operands` in the type that the result is worked out in, which has 32 bits for a half."""
    return [call.tensor(x, working_dtype(call.dtype)) for x in operands]


def _in_result_type(function: Callable[..., Any], call: Call, *operands: Operand) -> Any:
    return function(*_operands(call, *operands))


def _with_attributes(function: Callable[..., Any], call: Call, x: Value, *a: Any, **k: Any) -> Any:
    return function(call.tensor(x), *a, **k)


def _in_promoted_type(function: Callable[..., Any], call: Call, *operands: Operand) -> Any:
    return function(*(call.tensor(x, call.promoted) for x in operands))


def hypot(a: Value, b: Value) -> Any:
    x, y = (pointwise.cast(side, "float64") for side in (a, b))
    return pointwise.sqrt(x * x + y * y)


_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 floor_divide fmod log log1p "
    "maximum minimum reciprocal remainder rsqrt sign sin sinh sqrt tan tanh"
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(pointwise, name) for name in _SAME_NAME.split()},
    "abs": pointwise.absolute,
    "neg": pointwise.negative,
    "mul": pointwise.multiply,
    "div": pointwise.divide,
    "exp2": partial(pointwise.power, 2.0),
    "log2": lambda x: pointwise.log(x) / math.log(2),
    "log10": lambda x: pointwise.log(x) / math.log(10),
    "hypot": hypot,
    "erfc": lambda x: 1 - pointwise.erf(x),
    "bitwise_and": logic.bitwise_and,
    "bitwise_or": logic.bitwise_or,
    "bitwise_xor": logic.bitwise_xor,
    "bitwise_not": logic.invert,
    "bitwise_left_shift": logic.shift_left,
    "bitwise_right_shift": logic.shift_right,
    "__lshift__": logic.shift_left,
    "__rshift__": logic.shift_right,
    "logical_and": logic.bitwise_and,
    "logical_or": logic.bitwise_or,
    "logical_xor": logic.bitwise_xor,
    "logical_not": logic.invert,
}
_WITH_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    "elu": activations.elu,
    "gelu": activations.gelu,
    "hardsigmoid": activations.hard_sigmoid,
    "hardswish": activations.hard_swish,
    "leaky_relu": activations.leaky_relu,
    "mish": activations.mish,
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "silu": activations.swish,
}
_COMPARISONS = {
    "eq": logic.equal,
    "ne": logic.not_equal,
    "lt": logic.less,
    "le": logic.less_equal,
    "gt": logic.greater,
    "ge": logic.greater_equal,
}

for _table, _converter in (
    (_ELEMENTWISE, _in_result_type),
    (_WITH_ATTRIBUTES, _with_attributes),
    (_COMPARISONS, _in_promoted_type),
):
    for _name, _function in _table.items():
        converts(_name)(partial(_converter, _function))


def _rounded(function: Callable[..., Any], call: Call, x: Value) -> Any:
    return function(x) if x.dtype.is_float else x


for _name in ("ceil", "floor", "round", "trunc"):
    converts(_name)(partial(_rounded, getattr(pointwise, _name)))


def _times(call: Call, x: Operand, factor: Operand) -> Any:
    if isinstance(factor, int | float) and factor == 1:
        return _operands(call, x)[0]
    return pointwise.multiply(*_operands(call, x, factor))


@converts("add")
def _add(call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Any:
    return _times(call, a, 1) + _times(call, b, alpha)


@converts("sub")
def _subtract(call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Any:
    return _times(call, a, 1) - _times(call, b, alpha)


@converts("div.Tensor_mode", "div.Scalar_mode")
def _divide(call: Call, a: Operand, b: Operand, *, rounding_mode: str | None) -> Any:
    if rounding_mode == "floor":
        return pointwise.floor_divide(*_operands(call, a, b))
    quotient = pointwise.divide(*_operands(call, a, b))
    return _rounded(pointwise.trunc, call, quotient) if rounding_mode else quotient


@converts("pow")
def _power(call: Call, base: Operand, exponent: Operand) -> Any:
    if isinstance(exponent, int | float):
        return pointwise.power(*_operands(call, base), exponent)
    return pointwise.power(*_operands(call, base, exponent))


@converts("round.decimals")
def _round_to(call: Call, x: Value, *, decimals: int) -> Any:
    wide, scale = _operands(call, x, 10 ** abs(decimals))
    return (
        pointwise.round(wide / scale) * scale
        if decimals < 0
        else pointwise.round(wide * scale) / scale
    )


@converts("clamp")
def _clamp(call: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Any:
    bounds = (None if bound is None else call.tensor(bound) for bound in (low, high))
    return pointwise.clip(call.tensor(x), *bounds)


@converts("hardtanh")
def _hardtanh(call: Call, x: Value, low: Operand = -1, high: Operand = 1) -> Any:
    return _clamp(call, x, low, high)


@converts("where.self")
def _where(call: Call, condition: Value, a: Operand, b: Operand) -> Any:
    return logic.where(call.tensor(condition, BOOL), call.tensor(a), call.tensor(b))


@converts("isnan")
def _is_nan(call: Call, x: Value) -> Any:
    return logic.is_nan(x)


@converts("isinf")
def _is_inf(call: Call, x: Value) -> Any:
    return logic.is_inf(x)


def _axes(x: Value, dim: Dims) -> Dims:
    """PyTorch takes an empty list for all axes, and lets a scalar have an axis 0."""
    return None if x.ndim == 0 or dim == [] else dim


def _reduce(
    function: Callable[..., Any],
    call: Call,
    x: Value,
    dim: Dims = None,
    keepdim: bool = False,
    **_: Any,
) -> Any:
    return function(call.tensor(x), _axes(x, dim), keepdim)


converts("sum.default", "sum.dim_IntList")(partial(_reduce, reductions.sum))
converts("mean.default", "mean.dim")(partial(_reduce, reductions.mean))
converts("prod.default", "prod.dim_int")(partial(_reduce, reductions.prod))
converts("amax", "max")(partial(_reduce, reductions.max))
converts("amin", "min")(partial(_reduce, reductions.min))
converts("logsumexp")(partial(_reduce, reductions.log_sum_exp))


@converts("any.default", "any.dim", "any.dims")
def _any(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Any:
    flags = call.tensor(call.tensor(x, BOOL), UINT8)
    return reductions.max(flags, dim if x.ndim else None, keepdim)


@converts("var.correction")
def _variance(
    call: Call, x: Value, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    return reductions.variance(x, _axes(x, dim), keepdim, 1 if correction is None else correction)


@converts("var_mean.correction")
def _variance_and_mean(call: Call, x: Value, dim: Dims = None, **options: Any) -> Any:
    mean = reductions.mean(x, _axes(x, dim), options.get("keepdim", False))
    return _variance(call, x, dim, **options), mean


@converts("linalg_vector_norm")
def _norm(
    call: Call, x: Value, order: float = 2, dim: Dims = None, keepdim: bool = False, **_: Any
) -> Any:
    x, axes = call.tensor(x), _axes(x, dim)
    if order == 0:
        return reductions.sum(call.tensor(logic.not_equal(x, 0)), axes, keepdim)
    if math.isinf(order):
        extreme = reductions.max if order > 0 else reductions.min
        return extreme(pointwise.absolute(x), axes, keepdim)
    return reductions.norm(x, axes, keepdim, order)


def _position(
    find: Callable[..., Any], call: Call, x: Value, dim: int | None = None, keepdim: bool = False
) -> Any:
    if dim is None or x.ndim == 0:
        return reshape(find(reshape(x, (-1,)), 0), (1,) * (x.ndim * keepdim))
    return find(x, dim, keepdim)


def _extreme(
    reduce: Any, find: Any, call: Call, x: Value, dim: int, keepdim: bool = False
) -> tuple[Value, Value]:
    return _reduce(reduce, call, x, dim, keepdim), _position(find, call, x, dim, keepdim)


converts("argmax")(partial(_position, reductions.argmax))
converts("argmin")(partial(_position, reductions.argmin))
converts("max.dim")(partial(_extreme, reductions.max, reductions.argmax))
converts("min.dim")(partial(_extreme, reductions.min, reductions.argmin))


def _along(function: Callable[..., Any], call: Call, x: Value, dim: int, *_: Any, **__: Any) -> Any:
    if x.ndim == 0:
        return reshape(function(reshape(call.tensor(x), (1,)), 0), ())
    return function(call.tensor(x), dim)


converts("cumsum")(partial(_along, scans.cumsum))
converts("cumprod")(partial(_along, scans.cumprod))
converts("logcumsumexp")(partial(_along, scans.log_cumsum_exp))
converts("_softmax")(partial(_along, normalization.softmax))
converts("_log_softmax")(partial(_along, normalization.log_softmax))


@converts("matmul", "mm", "bmm", "mv", "dot")
def _matmul(call: Call, a: Value, b: Value) -> Any:
    return matmul(a, b)


@converts("linear")
def _linear(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Any:
    product = matmul(x, transpose(weight))
    return product if bias is None else product + bias


@converts("addmm", "baddbmm", "addmv")
def _add_product(
    call: Call, bias: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1
) -> Any:
    product = _times(call, matmul(a, b), alpha)
    # With a factor of 0 the bias may be uninitialised, and its NaNs do not spread.
    is_ignored = isinstance(beta, int | float) and beta == 0
    return product if is_ignored else product + _times(call, bias, beta)


@converts("einsum")
def _einsum(call: Call, equation: str, operands: list[Value], *, path: Any = None) -> Any:
    return einsum(equation, operands)
