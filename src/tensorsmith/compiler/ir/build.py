"""Constructors that take Python numbers as well as expressions, and settle their types."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError
from tensorsmith.compiler.ir.dtype import BOOL, FLOAT32, INDEX, DType, as_dtype, promote
from tensorsmith.compiler.ir.expr import (
    FALSE,
    TRUE,
    Binary,
    BinaryOp,
    Call,
    Cast,
    Compare,
    CompareOp,
    Const,
    Expr,
    Select,
    index_constant,
)
from tensorsmith.compiler.ir.intrinsics import INTRINSICS, REINTERPRET

Operand: TypeAlias = "Expr | int | float | np.generic"


def const(value: Any, dtype: Any = None) -> Const:
    """`value` as a constant. By default an int is an index and a float has 32 bits."""
    if isinstance(value, np.generic):
        dtype, value = dtype or value.dtype, value.item()
    if not isinstance(value, int | float):
        raise ArgumentTypeError(f"expected a number or an expression, got {type(value).__name__}")
    if dtype is None:
        dtype = BOOL if isinstance(value, bool) else INDEX if isinstance(value, int) else FLOAT32
    dtype = as_dtype(dtype)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Const(float(dtype.numpy.type(float(value))), dtype)
    if dtype is BOOL:
        return Const(bool(value), dtype)
    lowest, highest = dtype.limits
    if not lowest <= value <= highest:
        raise ArgumentError(f"{value} does not fit in {dtype.stored}")
    return Const(int(value), dtype)


def as_expr(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def as_index(value: Operand) -> Expr:
    if type(value) is int and -(2**63) <= value < 2**63:
        return index_constant(value)
    expr = value if isinstance(value, Expr) else const(value)
    if expr.dtype is INDEX:
        return expr
    if not expr.dtype.is_integer:
        raise ArgumentTypeError(
            f"an index or a size must be an integer, but `{expr}` is {expr.dtype}",
            hint="divide with //, or convert with .astype('int64')",
        )
    return cast(INDEX, expr)


def cast(dtype: Any, value: Operand) -> Expr:
    """Convert as C does. A float beyond an integer type's range saturates, and NaN gives 0."""
    dtype = as_dtype(dtype)
    if not isinstance(value, Expr):
        return const(value, dtype)
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and dtype.limits[0] <= value.value <= dtype.limits[1]:
        return const(value.value, dtype) if dtype is not BOOL else const(value.value != 0)
    return Cast(dtype, value)


def reinterpret(dtype: Any, value: Expr) -> Expr:
    """The bits of `value`, read as another type of the same width."""
    dtype = as_dtype(dtype)
    if dtype.bits != value.dtype.bits:
        raise ArgumentTypeError(f"cannot reinterpret {value.dtype} as {dtype}: the widths differ")
    return Call(dtype.with_lanes(value.dtype.lanes), REINTERPRET, (value,))


def unify(*operands: Operand) -> list[Expr]:
    """Bring operands to one type. A Python number takes the type of the others where it can."""
    for x in operands:
        if type(x) is not int and getattr(x, "dtype", None) is not INDEX:
            break
    else:
        return list(map(as_index, operands))
    typed = [as_expr(x).dtype for x in operands if type(x) not in (int, float)]
    dtype = reduce(promote, typed, BOOL)
    if not dtype.is_float and any(type(x) is float for x in operands):
        dtype = FLOAT32
    elif dtype is BOOL and any(type(x) is int for x in operands):
        dtype = INDEX
    return [cast(dtype, x) for x in operands]


def binary(op: BinaryOp, left: Operand, right: Operand) -> Expr:
    a, b = unify(left, right)
    if op in ("&", "|", "^", "<<", ">>") and a.dtype.is_float:
        raise ArgumentTypeError(f"`{op}` needs integers or booleans, got {a.dtype}")
    if a.dtype is BOOL:
        if op in ("&", "min", "*"):
            return all_of(a, b)
        if op in ("|", "max", "+"):
            return any_of(a, b)
        if op != "^":
            raise ArgumentTypeError(f"`{op}` is not defined for booleans", hint="use .astype")
    if op == "//" and a.dtype.is_float:
        return call("floor", Binary("/", a, b))
    return Binary(op, a, b)


def true_divide(left: Operand, right: Operand) -> Expr:
    a, b = unify(left, right)
    if not a.dtype.is_float:
        raise ArgumentTypeError(
            f"`/` is ambiguous for the integers `{a}` and `{b}`",
            hint="use // to round down, or convert one side with .astype('float32')",
        )
    return Binary("/", a, b)


def minimum(left: Operand, right: Operand) -> Expr:
    return binary("min", left, right)


def maximum(left: Operand, right: Operand) -> Expr:
    return binary("max", left, right)


def compare(op: CompareOp, left: Operand, right: Operand) -> Expr:
    return Compare(op, *unify(left, right))


def negate(value: Expr) -> Expr:
    return call("neg", value) if value.dtype.is_float else binary("-", 0, value)


def invert(value: Expr) -> Expr:
    if value.dtype is BOOL:
        return logical_not(value)
    return binary("^", value, value.dtype.limits[1] if value.dtype.kind == "uint" else -1)


def call(function: str, *operands: Operand) -> Expr:
    arguments = unify(*operands)
    if INTRINSICS[function].libm and not arguments[0].dtype.is_float:
        arguments = [cast(FLOAT32, argument) for argument in arguments]
    return Call(arguments[0].dtype, function, tuple(arguments))


def as_condition(value: Operand) -> Expr:
    return cast(BOOL, as_expr(value))


def select(condition: Operand, then: Operand, otherwise: Operand) -> Expr:
    """`then` where `condition` holds, else `otherwise`. The other side is not evaluated."""
    test = as_condition(condition)
    a, b = unify(then, otherwise)
    return a if test is TRUE else b if test is FALSE else Select(test, a, b)


def choose(position: Expr, options: Sequence[Operand]) -> Expr:
    """`options[position]`: a table that folds away when the loop over `position` is unrolled."""
    *others, result = unify(*options)
    for at, option in reversed(list(enumerate(others))):
        result = Select(position == at, option, result)
    return result


def all_of(*conditions: Operand) -> Expr:
    """Logical and. As in Python, a condition protects the loads in those after it."""
    return _short_circuit("&", TRUE, FALSE, conditions)


def any_of(*conditions: Operand) -> Expr:
    """Logical or. As in Python, a condition protects the loads in those after it."""
    return _short_circuit("|", FALSE, TRUE, conditions)


def _short_circuit(op: BinaryOp, neutral: Expr, decisive: Expr, terms: Sequence[Operand]) -> Expr:
    result = neutral
    for term in map(as_condition, terms):
        if result is neutral or term is decisive:
            result = term
        elif result is decisive or term is neutral or term is result:
            continue
        elif not term.reads_memory:
            result = Binary(op, result, term)
        else:
            result = Select(result, term, FALSE) if op == "&" else Select(result, TRUE, term)
    return result


def logical_not(condition: Operand) -> Expr:
    match test := as_condition(condition):
        case Const(value):
            return const(not value)
        case Compare("==", a, b):
            return Compare("!=", a, b)
        case Compare("!=", a, b):
            return Compare("==", a, b)
        case Compare(op, a, b) if not a.dtype.is_float:
            return Compare("<=" if op == "<" else "<", b, a)
        case Binary("&" | "|" as op, a, b):
            return Binary("|" if op == "&" else "&", logical_not(a), logical_not(b))
        case Binary("^", a, Const(True)):
            return a
    return Binary("^", test, TRUE)


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `condition` joins with and."""
    match condition:
        case Binary("&", a, b) | Select(a, b, Const(False)):
            return conjuncts(a) + conjuncts(b)
    return [] if condition is TRUE else [condition]


def zero(dtype: DType) -> Const:
    return const(0, dtype)
