"""Sizes and other numbers that Python code computes with, and assertions about them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir import build
from tensorsmith.compiler.ir.dtype import BOOL, FLOAT64, INDEX
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import product
from tensorsmith.compiler.ir.stmt import verbatim
from tensorsmith.frontends.torch.call import CONVERTERS, Call, Scalar, converts


def _number(x: Scalar) -> Expr:
    """Python's floats have 64 bits."""
    return build.const(x, FLOAT64) if isinstance(x, float) else build.as_expr(x)


def _real(x: Scalar) -> Expr:
    return build.cast(FLOAT64, x)


def _whole(rounding: str, x: Scalar) -> Expr:
    number = _number(x)
    return build.cast(INDEX, build.call(rounding, number) if number.dtype.is_float else number)


def _power(base: Scalar, exponent: Scalar) -> Any:
    if isinstance(exponent, int) and 0 <= exponent <= 8:
        return math.prod([_number(base)] * exponent)
    result = build.call("pow", _real(base), _real(exponent))
    is_real = isinstance(exponent, int) and exponent < 0
    is_real |= _number(base).dtype.is_float or _number(exponent).dtype.is_float
    return result if is_real else _whole("round", result)


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(_number, operands))


_AS_IN_PYTHON = "add sub mul floordiv mod neg abs eq ne lt le gt ge and_ or_ lshift rshift"

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{(f := getattr(operator, name)): _on_numbers(f) for name in _AS_IN_PYTHON.split()},
    operator.truediv: lambda a, b: _real(a) / _real(b),
    operator.pow: _power,
    math.floor: partial(_whole, "floor"),
    math.ceil: partial(_whole, "ceil"),
    math.trunc: partial(_whole, "trunc"),
    round: partial(_whole, "round"),
    torch.sym_int: partial(_whole, "trunc"),
    torch.sym_float: _real,
    torch.sym_min: _on_numbers(build.minimum),
    torch.sym_max: _on_numbers(build.maximum),
    torch.sym_not: build.logical_not,
    torch.sym_ite: _on_numbers(build.select),
    torch.sym_sum: lambda terms: reduce(operator.add, map(_number, terms)),
    torch.sym_sqrt: lambda x: build.call("sqrt", _real(x)),
}


def _compute(call: Call, *operands: Any) -> Any:
    result = build.as_expr(FUNCTIONS[call.node.target](*operands))
    return call.sizing.simplify.size(result) if result.dtype is INDEX else result


CONVERTERS.update(dict.fromkeys(FUNCTIONS, _compute))
CONVERTERS[operator.getitem] = lambda call, results, position: results[position]


@converts("sym_size.int")
def _size(call: Call, x: Value, axis: int) -> Dim:
    return x.shape[axis]


@converts("sym_numel")
def _count(call: Call, x: Value) -> Dim:
    return product(x.shape)


@converts("_local_scalar_dense")
def _item(call: Call, x: Value) -> Scalar:
    [scalar] = call.sizing.scalars(x)
    if x.dtype is BOOL:
        return build.as_condition(scalar)
    return _real(scalar) if x.dtype.is_float else scalar


@converts("_assert_scalar")
def _assert_scalar(call: Call, condition: Scalar, message: str) -> None:
    call.sizing.require(build.as_condition(condition), verbatim(message))


@converts("_assert_async.default", "_assert_async.msg")
def _assert_tensor(call: Call, condition: Value, message: str = "an assertion failed") -> None:
    _assert_scalar(call, _item(call, condition), message)


@converts("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def _hint(call: Call, *_: Any, **__: Any) -> None:
    """Types are static, and a range comes with assertions of its own."""
