"""Elementwise operators, reductions and products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import const
from tensorsmith.compiler.ir.dtype import BOOL, FLOAT16, UINT8
from tensorsmith.compiler.ir.sizes import product, same_size
from tensorsmith.compiler.ops import activations, logic, normalization, pointwise, reductions, scans
from tensorsmith.compiler.ops.einsum import einsum
from tensorsmith.compiler.ops.linear_algebra import determinant
from tensorsmith.compiler.ops.matrix_products import matmul
from tensorsmith.compiler.ops.movement import reshape, transpose
from tensorsmith.compiler.ops.precision import working_dtype
from tensorsmith.compiler.ops.validate import normal_axes
from tensorsmith.frontends.torch.call import Call, Operand, converts

Dims = int | Sequence[int] | None


def _operands(call: Call, *operands: Operand) -> list[Value]:
    """`operands` rounded to the result's type, then in the type that it is worked out in."""
    return [_unrounded(call, call.tensor(x)) for x in operands]


def _unrounded(call: Call, x: Operand) -> Value:
    return call.tensor(x, working_dtype(call.dtype))


def _is_lone(x: Operand) -> bool:
    return not isinstance(x, Value) or same_size(product(x.shape), 1)


def _is_number(x: Operand, number: float) -> bool:
    return isinstance(x, int | float) and x == number


def _scaling(function: Callable[..., Any], call: Call, x: Operand, factor: Operand) -> Any:
    """A lone factor or divisor is the one operand that PyTorch does not round to a half."""
    factor = factor if _is_lone(factor) else call.tensor(factor)
    return function(*_operands(call, x), _unrounded(call, factor))


def _in_result_type(function: Callable[..., Any], call: Call, *operands: Operand) -> Any:
    return function(*_operands(call, *operands))


def _with_attributes(function: Callable[..., Any], call: Call, x: Value, *a: Any, **k: Any) -> Any:
    return function(call.tensor(x), *a, **k)


def _in_promoted_type(function: Callable[..., Any], call: Call, *operands: Operand) -> Any:
    return function(*(call.tensor(x, call.promoted) for x in operands))


_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp exp2 expm1 fmod hypot log log10 "
    "log1p log2 maximum minimum reciprocal remainder rsqrt sin sinh sqrt tan tanh"
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(pointwise, name) for name in _SAME_NAME.split()},
    "abs": pointwise.absolute,
    "neg": pointwise.negative,
    "sign": lambda x: logic.where(logic.is_nan(x), 0, pointwise.sign(x)),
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
_SCALING = {
    "mul": pointwise.multiply,
    "div": pointwise.divide,
    "floor_divide": pointwise.floor_divide,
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
    (_SCALING, _scaling),
    (_WITH_ATTRIBUTES, _with_attributes),
    (_COMPARISONS, _in_promoted_type),
):
    for _name, _function in _table.items():
        converts(_name)(partial(_converter, _function))


def _rounded(function: Callable[..., Any], call: Call, x: Value) -> Any:
    return function(x) if x.dtype.is_float else x


for _name in ("ceil", "floor", "round", "trunc"):
    converts(_name)(partial(_rounded, getattr(pointwise, _name)))


def times(call: Call, x: Operand, factor: Operand) -> Any:
    if _is_number(factor, 1):
        return _operands(call, x)[0]
    return _scaling(pointwise.multiply, call, x, factor)


def _add(
    function: Callable[..., Any], call: Call, a: Operand, b: Operand, alpha: Operand = 1
) -> Any:
    factor = alpha if _is_number(alpha, 1) else call.tensor(call.fitting(alpha))
    return function(*_operands(call, a), times(call, b, factor))


converts("add")(partial(_add, pointwise.add))
converts("sub")(partial(_add, pointwise.subtract))


@converts("div.Tensor_mode", "div.Scalar_mode")
def _divide(call: Call, a: Operand, b: Operand, *, rounding_mode: str | None) -> Any:
    if rounding_mode == "floor":
        return _scaling(pointwise.floor_divide, call, a, b)
    quotient = _scaling(pointwise.divide, call, a, b)
    quotient = quotient if _is_lone(b) else call.tensor(quotient)
    return _rounded(pointwise.trunc, call, quotient) if rounding_mode else quotient


@converts("pow")
def _power(call: Call, base: Operand, exponent: Operand) -> Any:
    if not isinstance(exponent, int | float):
        return pointwise.power(*_operands(call, base, exponent))
    [x] = _operands(call, base)
    if exponent in (0.5, -0.5) and call.dtype is not FLOAT16:
        return pointwise.sqrt(x) if exponent > 0 else pointwise.rsqrt(x)
    if exponent < 0 and not x.dtype.is_float:
        raise ArgumentError("an integer cannot be raised to a negative power")
    if call.dtype.is_half:
        exponent = float(const(exponent, call.dtype).value)
    return pointwise.power(x, exponent if x.dtype.is_float else call.fitting(exponent))


@converts("round.decimals")
def _round_to(call: Call, x: Value, *, decimals: int) -> Any:
    wide, scale = _unrounded(call, x), _unrounded(call, 10.0 ** abs(decimals))
    return (
        pointwise.round(wide / scale) * scale
        if decimals < 0
        else pointwise.round(wide * scale) / scale
    )


@converts("clamp")
def _clamp(call: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Any:
    bounds = (None if bound is None else call.tensor(call.fitting(bound)) for bound in (low, high))
    return pointwise.clip(call.tensor(x), *bounds)


@converts("logit")
def _logit(call: Call, x: Value, epsilon: float | None = None) -> Any:
    """The bounds are rounded, and in a half `1 - epsilon` may well be 1."""
    x = call.tensor(x)
    if epsilon is not None and epsilon >= 0:
        low = call.tensor(epsilon)
        x = logic.where(logic.less(x, low), low, pointwise.minimum(x, 1 - low))
    wide = _unrounded(call, x)
    return pointwise.log(wide / (1 - wide))


@converts("hardtanh")
def _hardtanh(call: Call, x: Value, low: Operand = -1, high: Operand = 1) -> Any:
    return _clamp(call, x, low, high)


@converts("where.self")
def _where(call: Call, condition: Value, a: Operand, b: Operand) -> Any:
    return logic.where(call.tensor(condition, BOOL), call.tensor(a), call.tensor(b))


@converts("masked_fill.Scalar")
def _masked_fill(call: Call, x: Value, mask: Value, value: Operand) -> Any:
    return _where(call, mask, call.fitting(value), x)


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
converts("logsumexp")(partial(_reduce, reductions.log_sum_exp))


def _pick(
    function: Callable[..., Any], call: Call, x: Value, dim: Dims = None, keepdim: bool = False
) -> Any:
    message = "an empty axis has no largest or smallest element"
    call.sizing.require(
        product(x.shape[at] for at in normal_axes(_axes(x, dim), x.ndim)) > 0, message
    )
    return _reduce(function, call, x, dim, keepdim)


converts("amax", "max")(partial(_pick, reductions.max))
converts("amin", "min")(partial(_pick, reductions.min))


@converts("any.default", "any.dim", "any.dims")
def _any(call: Call, x: Value, dim: Dims = None, keepdim: bool = False) -> Any:
    flags = call.tensor(call.tensor(x, BOOL), UINT8)
    return reductions.max(flags, dim if x.ndim else None, keepdim)


@converts("var.correction")
def _variance(
    call: Call, x: Value, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    return reductions.variance(x, _axes(x, dim), keepdim, 1 if correction is None else correction)


@converts("std.correction")
def _deviation(call: Call, x: Value, dim: Dims = None, **options: Any) -> Any:
    """PyTorch squares in float64. Scaling by a power of two gives float32 the same reach."""
    wide = _unrounded(call, x)
    top = reductions.max(pointwise.absolute(wide), _axes(x, dim), keepdims=True)
    scale = logic.where(logic.less(top, 2.0**-30), 2.0**75, call.tensor(1, wide.dtype))
    scale = logic.where(logic.greater(top, 2.0**50), 2.0**-75, scale)
    scaled = pointwise.sqrt(_variance(call, wide * scale, dim, **options))
    return call.tensor(scaled / reshape(scale, scaled.shape))


def _with_mean(spread: Any, call: Call, x: Value, dim: Dims = None, **options: Any) -> Any:
    mean = reductions.mean(x, _axes(x, dim), options.get("keepdim", False))
    return spread(call, x, dim, **options), mean


converts("var_mean.correction")(partial(_with_mean, _variance))
converts("std_mean.correction")(partial(_with_mean, _deviation))


@converts("linalg_vector_norm")
def _norm(
    call: Call, x: Value, order: float = 2, dim: Dims = None, keepdim: bool = False, **_: Any
) -> Any:
    x, axes = call.tensor(x), _axes(x, dim)
    if order == 0:
        return reductions.sum(call.tensor(logic.not_equal(x, 0)), axes, keepdim)
    if math.isinf(order):
        extreme = reductions.max if order > 0 else reductions.min
        return _pick(extreme, call, pointwise.absolute(x), dim, keepdim)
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
    mapped = matmul(x, transpose(weight))
    return mapped if bias is None else mapped + bias


@converts("addmm", "baddbmm", "addmv")
def _add_product(
    call: Call, bias: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1
) -> Any:
    scaled = times(call, matmul(a, b), alpha)
    # With a factor of 0 the bias may be uninitialised, and its NaNs do not spread.
    return scaled if _is_number(beta, 0) else scaled + times(call, bias, beta)


@converts("_linalg_det")
def _determinant(call: Call, x: Value) -> Any:
    return determinant(x), None, None


@converts("einsum")
def _einsum(call: Call, equation: str, operands: list[Value], *, path: Any = None) -> Any:
    return einsum(equation, operands)
