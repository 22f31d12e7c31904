"""TensorFlow Lite's elementwise operators, reductions and spectra.

Names that start with "Flex" are TensorFlow's own operators, which the converter leaves as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ir.sizes import same_size
from tensorsmith.compiler.ops import activations, logic, pointwise, reductions
from tensorsmith.compiler.ops.fourier import dft
from tensorsmith.compiler.ops.precision import converted
from tensorsmith.compiler.ops.scans import cumsum
from tensorsmith.compiler.ops.slicing import take_one
from tensorsmith.compiler.ops.validate import normal_axis, require_rank
from tensorsmith.frontends.tflite.step import ACTIVATIONS, Complex, Step, converts

_UNARY: dict[str, Callable[..., Any]] = {
    "ABS": pointwise.absolute,
    "CEIL": pointwise.ceil,
    "COS": pointwise.cos,
    "ELU": activations.elu,
    "EXP": pointwise.exp,
    "FLOOR": pointwise.floor,
    "HARD_SWISH": activations.hard_swish,
    "LOG": pointwise.log,
    "LOGICAL_NOT": logic.invert,
    "LOGISTIC": activations.sigmoid,
    "LOG_SOFTMAX": ops.log_softmax,
    "NEG": pointwise.negative,
    "RELU": ACTIVATIONS[1],
    "RELU6": ACTIVATIONS[3],
    "RELU_0_TO_1": lambda x: pointwise.clip(x, 0, 1),
    "RELU_N1_TO_1": ACTIVATIONS[2],
    "ROUND": pointwise.round,
    "RSQRT": pointwise.rsqrt,
    "SIGN": pointwise.sign,
    "SIN": pointwise.sin,
    "SQRT": pointwise.sqrt,
    "SQUARE": lambda x: x * x,
    "TANH": pointwise.tanh,
    # All that these two do is done to every operator's inputs and outputs.
    "QUANTIZE": lambda x: x,
    "DEQUANTIZE": lambda x: converted(x, FLOAT32),
    "FlexIsInf": logic.is_inf,
    "FlexIsNan": logic.is_nan,
    "FlexSoftplus": activations.softplus,
    "FlexSoftsign": activations.softsign,
    **{
        f"Flex{name.title()}": getattr(pointwise, name)
        for names in ("erf erfc expm1 sinh cosh tan", "asin acos atan asinh acosh atanh")
        for name in names.split()
    },
}
_BINARY: dict[str, Callable[..., Any]] = {
    "ADD": pointwise.add,
    "ATAN2": pointwise.atan2,
    "BITWISE_XOR": logic.bitwise_xor,
    "DIV": pointwise.divide,
    "EQUAL": logic.equal,
    "FLOOR_DIV": pointwise.floor_divide,
    "FLOOR_MOD": pointwise.remainder,
    "GREATER": logic.greater,
    "GREATER_EQUAL": logic.greater_equal,
    "LESS": logic.less,
    "LESS_EQUAL": logic.less_equal,
    "LOGICAL_AND": logic.bitwise_and,
    "LOGICAL_OR": logic.bitwise_or,
    "MAXIMUM": pointwise.maximum,
    "MINIMUM": pointwise.minimum,
    "MUL": pointwise.multiply,
    "NOT_EQUAL": logic.not_equal,
    "POW": pointwise.power,
    "PRELU": activations.leaky_relu,
    "RIGHT_SHIFT": logic.shift_right,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
    "SUB": pointwise.subtract,
}
_REDUCTIONS = {
    "MEAN": reductions.mean,
    "SUM": reductions.sum,
    "REDUCE_PROD": reductions.prod,
    "REDUCE_MAX": reductions.max,
    "REDUCE_MIN": reductions.min,
    "REDUCE_ANY": reductions.max,
    "REDUCE_ALL": reductions.min,
}
_LEAST_NORM = 1e-6


@converts(*_UNARY)
def _unary(step: Step) -> Any:
    return _UNARY[step.operator.name](step.input(0))


@converts(*_BINARY)
def _binary(step: Step) -> Any:
    return _BINARY[step.operator.name](step.input(0), step.input(1))


@converts("ADD_N")
def _add_n(step: Step) -> Any:
    return functools.reduce(pointwise.add, step.all_inputs())


@converts("LEAKY_RELU")
def _leaky_relu(step: Step) -> Any:
    return activations.leaky_relu(step.input(0), step["alpha"])


@converts("GELU")
def _gelu(step: Step) -> Any:
    return activations.gelu(step.input(0), "tanh" if step["approximate"] else "none")


@converts("SELECT", "SELECT_V2")
def _select(step: Step) -> Any:
    condition, then, otherwise = map(step.input, range(3))
    if step.operator.name == "SELECT" and condition.ndim == 1 < then.ndim:
        condition = ops.reshape(condition, (*condition.shape, *[1] * (then.ndim - 1)))
    return logic.where(condition, then, otherwise)


@converts("CAST", as_stored=True)
def _cast(step: Step) -> Any:
    item = step.item(0)
    return converted(item.real if isinstance(item, Complex) else step.input(0), step.result_type())


@converts("BITCAST", as_stored=True)
def _bitcast(step: Step) -> Any:
    return pointwise.bitcast(step.input(0), step.result_type())


@converts("FAKE_QUANT")
def _fake_quant(step: Step) -> Any:
    """The range is moved a little, so that zero is one of the levels."""
    low, high, first = np.float32(step["low"]), np.float32(step["high"]), int(step["narrow"])
    if not (2 <= step["bits"] <= 16 and -1e30 < low < high - 1e-30 < 1e30):
        raise ModelError(f"there are no levels of {step['bits']} bits from {low} to {high}")
    last = 2 ** step["bits"] - 1
    scale = (high - low) / np.float32(last - first)
    zero = float(np.clip(np.floor(first - low / scale + 0.5), first, last))
    levels = pointwise.clip(step.input(0) / float(scale), first - zero, last - zero)
    return pointwise.trunc(levels + 0.5 * pointwise.sign(levels)) * float(scale)


@converts(*_REDUCTIONS)
def _reduce(step: Step) -> Any:
    x = step.input(0)
    axes = sorted({normal_axis(axis, x.ndim) for axis in step.axes(1)}) if x.ndim else []
    return _REDUCTIONS[step.operator.name](x, axes, step["keep_dims"]) if axes else x


@converts("ARG_MAX", "ARG_MIN")
def _arg_extreme(step: Step) -> Any:
    find = reductions.argmax if step.operator.name == "ARG_MAX" else reductions.argmin
    return converted(find(step.input(0), step.axis(1)), step.result_type())


@converts("CUMSUM")
def _cumsum(step: Step) -> Any:
    return cumsum(step.input(0), step.axis(1), step["exclusive"], step["reverse"])


@converts("SOFTMAX")
def _softmax(step: Step) -> Any:
    return ops.softmax(step.input(0) if step["beta"] == 1 else step.input(0) * step["beta"])


@converts("L2_NORMALIZATION")
def _l2_normalization(step: Step) -> Any:
    x = step.input(0)
    return x / pointwise.maximum(reductions.norm(x, -1, keepdims=True), _LEAST_NORM)


@converts("RFFT2D")
def _rfft2d(step: Step) -> Any:
    x, (rows, columns) = step.input(0), step.sizes(1, 2)
    require_rank(x, "the input", 2, np.inf)
    spectrum = dft(ops.reshape(x, (*x.shape, 1)), -2, columns, onesided=True)
    # A transform of one axis is written as that of a single row.
    if not (same_size(rows, 1) and same_size(x.shape[-2], 1)):
        spectrum = dft(spectrum, -3, rows)
    return Complex(take_one(spectrum, 0, -1), take_one(spectrum, 1, -1))


_OF_COMPLEX: dict[str, Callable[[Value, Value], Any]] = {
    "REAL": lambda real, _: real,
    "IMAG": lambda _, imaginary: imaginary,
    "COMPLEX_ABS": pointwise.hypot,
}


@converts(*_OF_COMPLEX)
def _of_complex(step: Step) -> Any:
    if not isinstance(x := step.item(0), Complex):
        raise ModelError("its input is not complex")
    return _OF_COMPLEX[step.operator.name](x.real, x.imaginary)
