"""The small functions that device code uses: those of C, with a GPU's own mathematics."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorsmith.codegen.c_support import Shortcut, Support
from tensorsmith.codegen.gpu.dialects import Dialect
from tensorsmith.ir.approximations import APPROXIMATIONS
from tensorsmith.ir.build import call, select
from tensorsmith.ir.dtype import FLOAT16, FLOAT32, DType, as_dtype
from tensorsmith.ir.expr import Call, Expr, Var
from tensorsmith.ir.intrinsics import REINTERPRET

# A CPU approximates these to make vectors of them. A GPU has its own, with help from hardware.
_BUILT_IN = ("exp", "exp_below_zero", "log", "tanh", "erf", "sin", "cos")
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}


def _log1p(x: Expr) -> Expr:
    """The quotient makes up for the rounding of the sum."""
    total = 1 + x
    corrected = call("log", total) * (x / (total - 1))
    return select((total == 1) | (total == math.inf), x, corrected)


def _expm1(x: Expr) -> Expr:
    growth = call("exp", x)
    corrected = (growth - 1) * (x / call("log", growth))
    return select(growth == 1, x, select(abs(x) < 1, corrected, growth - 1))


_STAND_INS: dict[str, Callable[[Expr], Expr]] = {"log1p": _log1p, "expm1": _expm1}


class DeviceSupport(Support):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self.dialect = dialect

    def literal(self, value: int | float, dtype: DType) -> str:
        if dtype.is_float and not dtype.is_half and not math.isfinite(value):
            signed = as_dtype(f"int{dtype.bits}")
            bits = int(np.array(value, dtype.numpy).view(signed.numpy))
            return f"{self.call(REINTERPRET, dtype, [signed])}({self.literal(bits, signed)})"
        if dtype.is_integer and value == -(2**63):
            return f"({-(2**63) + 1} - 1)"
        return super().literal(value, dtype)

    def expand(self, expr: Expr) -> Expr | None:
        if not isinstance(expr, Call) or expr.dtype is not FLOAT32:
            return super().expand(expr)
        if expr.function in self.dialect.lacks:
            return (APPROXIMATIONS | _STAND_INS)[expr.function](Var("a", FLOAT32))
        return None if expr.function in _BUILT_IN else super().expand(expr)

    def _half_conversion(self, source: DType, dtype: DType) -> Shortcut | None:
        condition, widen, narrow = self.dialect.halves
        forms = {(FLOAT16, FLOAT32): (condition, widen), (FLOAT32, FLOAT16): (condition, narrow)}
        return forms.get((source, dtype))

    def _function(
        self,
        verb: str,
        result: DType,
        operands: Sequence[DType],
        body: Callable[[], str],
        shortcut: Shortcut | None = None,
    ) -> str:
        """The shortcuts are for CPUs, even where one stands in for a GPU."""
        return super()._function(verb, result, operands, body)

    def _bits(self, source: DType, dtype: DType) -> str:
        name = self.type(dtype)
        short = "u" * name.startswith("u") + _INTEGERS[dtype.bits] if name.endswith("_t") else name
        return self.dialect.bits.format(type=name, short_type=short)

    def _libm(self, name: str, dtype: DType) -> str:
        return self.dialect.float_function.format(name) if dtype is FLOAT32 else name
