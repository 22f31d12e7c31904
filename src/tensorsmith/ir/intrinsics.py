"""The pure functions that a `Call` may name, each with its meaning in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Intrinsic:
    """For those that only take floats, `libm` is the C function behind the float64 version."""

    evaluate: Callable[..., Any]
    libm: str | None = None


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _sigmoid(x: Any) -> Any:
    wide = np.asarray(x, np.float64)
    decay = np.exp(-np.abs(wide))
    return np.where(wide < 0, decay, 1) / (1 + decay)


_NAMED_AS_IN_C: dict[str, Callable[..., Any]] = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "pow": np.float_power,  # np.power takes a square root for 0.5, which differs at -inf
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
    # Right only up to zero, and free to give 0 in place of a denormal.
    "exp_below_zero": Intrinsic(np.exp, "exp"),
    "erf_plus_one": Intrinsic(lambda x: _erf(x) + 1, "erf"),
    "sigmoid": Intrinsic(_sigmoid, "exp"),
    **{name: Intrinsic(function, name) for name, function in _NAMED_AS_IN_C.items()},
}

# Two more have no value of their own to compute:
REINTERPRET = "reinterpret"  # the same bits as another type of the same width
ARGUMENT_SIZE = "argument_size"  # (parameter, axis): a size of a tensor passed to an entry

# These appear only inside expansions:
ANY_LANE = "any_lane"  # one boolean for a whole vector of them
CAST_IN_RANGE = "cast_in_range"  # a float, rounded toward zero, as an integer type that holds it
