"""`torch.special`, and the functions of a number's bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT64, INT32, as_dtype
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops import gamma
from tensorsmith.compiler.ops.bessel import POLYNOMIALS, airy, bessel, orthogonal_polynomial
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.per_element import per_element
from tensorsmith.frontends.torch.call import Call, Operand, converts


@operator
def greatest_divisor(x: Tensor, y: Tensor) -> Tensor:
    def euclid(b: Loops, x: Expr, y: Expr) -> Expr:
        p, q = b.scalar(abs(x)), b.scalar(abs(y))
        with b.while_(lambda: q.value != 0):
            p.value, q.value = q.value, p.value % q.value
        return p.value

    return per_element("gcd", euclid, x, y)


def _least_multiple(x: Value, y: Value) -> Any:
    """As in C, narrow integers are widened first."""
    x, y = (ops.cast(one, INT32 if one.dtype.bits < 32 else one.dtype) for one in (x, y))
    return ops.abs(ops.floor_divide(x, ops.maximum(greatest_divisor(x, y), 1)) * y)


def _bits(x: Value) -> Any:
    return ops.bitcast(x, f"int{x.dtype.bits}")


def _has_sign(x: Value) -> Any:
    return ops.less(_bits(x) if x.dtype.is_float else ops.cast(x, "int64"), 0)


def _copy_sign(x: Value, sign: Value) -> Any:
    return ops.where(_has_sign(sign), -ops.abs(x), ops.abs(x))


def _next_after(x: Value, goal: Value) -> Any:
    size = _bits(ops.abs(x))
    is_zero = ops.equal(x, 0)
    grows = ops.bitwise_or(is_zero, ops.equal(ops.less(x, goal), ops.greater(x, 0)))
    moved = ops.bitcast(ops.where(grows, size + 1, size - 1), x.dtype)
    moved = ops.where(ops.equal(x, goal), goal, _copy_sign(moved, ops.where(is_zero, goal, x)))
    return ops.where(ops.bitwise_or(ops.isnan(x), ops.isnan(goal)), x + goal, moved)


def _shifted(x: Value, degree: Value, family: str) -> Any:
    return orthogonal_polynomial(2 * x - 1, degree, family)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "copysign": _copy_sign,
    "nextafter": _next_after,
    "gcd": greatest_divisor,
    "lcm": _least_multiple,
    "lgamma": gamma.lgamma,
    "digamma": gamma.polygamma,
    "igamma": gamma.incomplete_gamma,
    "igammac": partial(gamma.incomplete_gamma, upper=True),
    "erfinv": gamma.erfinv,
    "i0": partial(bessel, kind="i", order=0),
    "special_i1": partial(bessel, kind="i", order=1),
    "special_airy_ai": airy,
    "special_erfcx": gamma.erfcx,
    "special_ndtri": gamma.normal_quantile,
    "special_zeta": gamma.zeta,
}
_BESSELS = {
    "bessel_j{}": "j",
    "bessel_y{}": "y",
    "modified_bessel_i{}": "i",
    "modified_bessel_k{}": "k",
    "i{}e": "scaled i",
    "scaled_modified_bessel_k{}": "scaled k",
}
for _name, _kind in _BESSELS.items():
    _FUNCTIONS |= {
        f"special_{_name}".format(n): partial(bessel, kind=_kind, order=n) for n in (0, 1)
    }
for _family in POLYNOMIALS:
    _name = _family.replace(" ", "_polynomial_")
    _FUNCTIONS[f"special_{_name}"] = partial(orthogonal_polynomial, family=_family)
    if _family.startswith("chebyshev"):
        _FUNCTIONS[f"special_shifted_{_name}"] = partial(_shifted, family=_family)


def _apply(function: Callable[..., Any], call: Call, *operands: Operand) -> Any:
    return function(*map(call.tensor, operands))


for _name, _function in _FUNCTIONS.items():
    _with_numbers = {"x_scalar", "n_scalar", "self_scalar", "other_scalar"}
    _with_numbers &= set(getattr(torch.ops.aten, _name).overloads())
    converts(_name, *(f"{_name}.{one}" for one in _with_numbers))(partial(_apply, _function))


@converts("polygamma")
def _polygamma(call: Call, order: int, x: Value) -> Any:
    if order < 0:
        raise ArgumentError(f"the order cannot be negative, got {order}")
    return gamma.polygamma(call.tensor(x), order)


@converts("signbit")
def _sign_bit(call: Call, x: Value) -> Any:
    return _has_sign(x)


def _power_of_two(exponent: Value) -> Any:
    return ops.bitcast(ops.left_shift(exponent + 1023, 52), FLOAT64)


def _scaled(x: Value, exponent: Value) -> Any:
    """The float64 `x` times a power of two, which need not be a float64 itself."""
    whole = ops.clip(exponent, -3000, 3000)
    third = ops.floor_divide(whole, 3)
    return x * _power_of_two(third) * _power_of_two(third) * _power_of_two(whole - 2 * third)


@converts("ldexp")
def _ldexp(call: Call, x: Value, exponent: Value) -> Any:
    if exponent.dtype.is_float or not x.dtype.is_float:
        return call.tensor(x) * ops.exp2(call.tensor(exponent))
    return _scaled(call.tensor(x, FLOAT64), call.tensor(exponent, as_dtype("int64")))


@converts("frexp")
def _frexp(call: Call, x: Value) -> Any:
    wide = call.tensor(x, FLOAT64)
    size = ops.abs(wide)
    # A denormal number is made normal first.
    field, lifted = (ops.right_shift(_bits(one), 52) for one in (size, size * 2.0**64))
    exponent = ops.where(ops.equal(field, 0), lifted - 64, field) - 1022
    is_special = ops.bitwise_or(ops.equal(size, 0), ops.equal(field, 2047))
    exponent = ops.where(is_special, 0, exponent)
    return call.tensor(_scaled(wide, -exponent)), call.tensor(exponent, INT32)
