"""Operations that are defined by simpler ones, so that no back end has to know them.

A back end moves, selects and reinterprets float16 and bfloat16 as 16 bits, and does nothing else
with them: their arithmetic is done in float32 and rounded after each operation, as in NumPy.
"""

from __future__ import annotations

from functools import cache

from tensorsmith.ir.approximations import APPROXIMATIONS
from tensorsmith.ir.build import call, cast, select
from tensorsmith.ir.conversions import expand_cast
from tensorsmith.ir.dtype import BOOL, FLOAT32, DType
from tensorsmith.ir.expr import Binary, Broadcast, Call, Cast, Compare, Const, Expr, Var
from tensorsmith.ir.intrinsics import ANY_LANE, INTRINSICS, REINTERPRET
from tensorsmith.ir.traverse import rewriter


def expand(expr: Expr) -> Expr | None:
    """The operation at the root of `expr` in simpler ones, or None if it is primitive.

    The result is a function's body: variables named `a`, `b` and so on stand for the operands.
    """
    on_halves = isinstance(expr, Binary | Compare) and expr.left.dtype.is_half
    if not (on_halves or isinstance(expr, Cast | Call)):
        return None
    operands = [_parameter(at, child.dtype.element) for at, child in enumerate(expr.children)]
    return _expand(expr.with_children(operands), expr.dtype.lanes)


@cache
def _parameter(position: int, dtype: DType) -> Var:
    return Var(chr(ord("a") + position), dtype)


@cache
def _expand(operation: Expr, lanes: int) -> Expr | None:
    body = _scalar_form(operation)
    if body is None:
        return None
    vectors = {
        scalar: _parameter(at, scalar.dtype.with_lanes(lanes))
        for at, scalar in enumerate(operation.children)
    }

    def widen(expr: Expr) -> Expr:
        match expr:
            case Const() if lanes > 1:
                return Broadcast(expr, lanes)
            case Call(_, function, (mask,)) if function == ANY_LANE:
                return Call(BOOL, function, (mask,)) if lanes > 1 else mask
        return vectors.get(expr, expr)

    return rewriter(widen)(body)


def _scalar_form(expr: Expr) -> Expr | None:
    match expr:
        case Cast(dtype, x):
            return expand_cast(dtype, x)
        case Call(dtype, function, (x,)) if function == REINTERPRET:
            return cast(dtype, x) if BOOL in (dtype, x.dtype) else None
        case Call(_, function) if function not in INTRINSICS:
            return None
        case _ if expr.children[0].dtype.is_half:
            return _in_float32(expr)
        case Call(dtype, function, (x,)) if dtype is FLOAT32 and function in APPROXIMATIONS:
            return APPROXIMATIONS[function](x)
        case Call(_, "erf_plus_one", (x,)):
            return call("erf", x) + 1
        case Call(_, "sigmoid", (x,)):
            decay = call("exp", -abs(x))
            return select(x < 0, decay, 1) / (1 + decay)
        case Call(dtype, "abs", (x,)) if not dtype.is_float:
            return x if dtype.limits[0] == 0 else select(x < 0, -x, x)
        case Call(dtype, "neg", (x,)) if not dtype.is_float:
            return -x
    return None


def _in_float32(expr: Expr) -> Expr:
    operands = tuple(cast(FLOAT32, child) for child in expr.children)
    if isinstance(expr, Call):
        return cast(expr.dtype, Call(FLOAT32, expr.function, operands))
    return cast(expr.dtype, expr.with_children(operands))
