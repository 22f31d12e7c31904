"""The pure functions that a `Call` may name, each with its meaning in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Intrinsic:
    """`libm` is the double-precision C function, for those that only take floats."""

    evaluate: Callable[..., Any]
    libm: str | None = None


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


_NAMED_AS_IN_C = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "pow": np.power,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
}

INTRINSICS: dict[str, Intrinsic] = {
    "neg": Intrinsic(np.negative),
    "abs": Intrinsic(np.abs),
    "round": Intrinsic(np.rint, "rint"),
    **{name: Intrinsic(function, name) for name, function in _NAMED_AS_IN_C.items()},
}

# Two more have no value of their own to compute:
REINTERPRET = "reinterpret"  # the same bits as another type of the same width
ARGUMENT_SIZE = "argument_size"  # (parameter, axis): a size of a tensor passed to an entry
