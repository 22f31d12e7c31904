"""Tensor expressions: say what to compute, then schedule how."""

from __future__ import annotations

from tensorsmith.compiler.ir.build import all_of, any_of, const, reinterpret
from tensorsmith.compiler.lang.define import compute, placeholder, reduce_axis, var
from tensorsmith.compiler.lang.extern import call_packed, extern
from tensorsmith.compiler.lang.functions import (
    atan2,
    extreme,
    if_then_else,
    isfinite,
    isinf,
    isnan,
    max_value,
    min_value,
    popcount,
    power,
    rsqrt,
    truncdiv,
    truncmod,
    unary,
)
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import comm_reducer, max_over, min_over, sum_over
from tensorsmith.compiler.lang.schedule import Schedule, create_schedule
from tensorsmith.compiler.lang.stage import Stage
from tensorsmith.compiler.lang.tensorize import Intrinsic
from tensorsmith.compiler.lang.thread_axes import thread_axis
from tensorsmith.compiler.schedules.auto import auto_schedule

__all__ = [
    "Intrinsic",
    "Loops",
    "Schedule",
    "Stage",
    "Tensor",
    "abs",
    "acos",
    "acosh",
    "all",
    "any",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "auto_schedule",
    "call_packed",
    "ceil",
    "comm_reducer",
    "compute",
    "const",
    "cos",
    "cosh",
    "create_schedule",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "extern",
    "floor",
    "if_then_else",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "log2",
    "log10",
    "max",
    "max_value",
    "min",
    "min_value",
    "placeholder",
    "popcount",
    "power",
    "reduce_axis",
    "reinterpret",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "sum",
    "tan",
    "tanh",
    "thread_axis",
    "trunc",
    "truncdiv",
    "truncmod",
    "var",
]

sum = sum_over
min = extreme(min_over)
max = extreme(max_over)
all = all_of
any = any_of

abs = unary("abs")
acos = unary("acos")
acosh = unary("acosh")
asin = unary("asin")
asinh = unary("asinh")
atan = unary("atan")
atanh = unary("atanh")
ceil = unary("ceil")
cos = unary("cos")
cosh = unary("cosh")
erf = unary("erf")
exp = unary("exp")
exp2 = unary("exp2")
expm1 = unary("expm1")
floor = unary("floor")
log = unary("log")
log10 = unary("log10")
log1p = unary("log1p")
log2 = unary("log2")
round = unary("round")
sigmoid = unary("sigmoid")
sin = unary("sin")
sinh = unary("sinh")
sqrt = unary("sqrt")
tan = unary("tan")
tanh = unary("tanh")
trunc = unary("trunc")
