"""Elementwise functions that take a loop for each element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorsmith.compiler.ir.build import cast, const
from tensorsmith.compiler.ir.dtype import FLOAT64
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.ir.sizes import product, unravel
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.broadcasting import broadcast_load, broadcast_shape
from tensorsmith.compiler.ops.validate import common_dtype

# A term this much smaller than a sum no longer changes it.
NEGLIGIBLE = 2.0**-54


def per_element(name: str, function: Callable[..., Expr], *operands: Tensor) -> Tensor:
    """`function` of a builder and of the matching elements of `operands`, floats in float64."""
    dtype, shape = common_dtype(*operands), broadcast_shape(*(x.shape for x in operands))
    b = Loops(name)
    out = b.output(shape, dtype)
    with b.range(product(shape), kind="parallel" if shape else "serial") as flat:
        at, working = tuple(unravel(flat, shape)), FLOAT64 if dtype.is_float else dtype
        values = (b.let(cast(working, broadcast_load(x, at, shape)), "x") for x in operands)
        out[at] = function(b, *values)
    result: Tensor = b.finish()
    return result


def first_of(b: Loops, *cases: Any) -> Expr:
    """The value of the first pair whose condition holds, or else the last of `cases`. A value that
    is a function is worked out only then."""
    result = b.scalar(0, FLOAT64, "result")

    def decide(case: Any, *others: Any) -> None:
        if not others:
            result.value = case() if callable(case) else case
            return
        with b.if_(case[0]):
            decide(case[1])
        with b.else_():
            decide(*others)

    decide(*cases)
    return result.value


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    result: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def series(b: Loops, ratio: Callable[[Expr], Expr]) -> Expr:
    """A sum that starts with 1, in which term `k` is `ratio(k)` times the one before."""
    k, term, total = (b.scalar(1, FLOAT64, name) for name in ("k", "term", "total"))
    with b.while_(lambda: abs(term.value) > NEGLIGIBLE * abs(total.value)):
        term.value *= ratio(k.value)
        total.value += term.value
        k.value += 1
    return total.value
