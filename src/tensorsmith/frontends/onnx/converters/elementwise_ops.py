"""ONNX's elementwise operators: arithmetic, logic, casts and activations."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentTypeError, ModelError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ops import activations, logic, pointwise
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.frontends.onnx.narrow_types import NARROW_TYPES
from tensorsmith.frontends.onnx.node import Node, converts, maps
from tensorsmith.frontends.onnx.reader import element_type

# These take the node's inputs in order, and no attribute.
_DIRECT = {
    1: {
        "Abs": pointwise.absolute,
        "Acos": pointwise.acos,
        "Acosh": pointwise.acosh,
        "Asin": pointwise.asin,
        "Asinh": pointwise.asinh,
        "Atan": pointwise.atan,
        "Atanh": pointwise.atanh,
        "BitwiseNot": logic.invert,
        "Ceil": pointwise.ceil,
        "Cos": pointwise.cos,
        "Cosh": pointwise.cosh,
        "Exp": pointwise.exp,
        "Expm1": pointwise.expm1,
        "Floor": pointwise.floor,
        "HardSwish": activations.hard_swish,
        "IsNaN": logic.is_nan,
        "Log": pointwise.log,
        "Log1p": pointwise.log1p,
        "Mish": activations.mish,
        "Neg": pointwise.negative,
        "Not": logic.invert,
        "Reciprocal": pointwise.reciprocal,
        "Relu": activations.relu,
        "Round": pointwise.round,
        "Sigmoid": activations.sigmoid,
        "Sign": pointwise.sign,
        "Sin": pointwise.sin,
        "Sinh": pointwise.sinh,
        "Softplus": activations.softplus,
        "Softsign": activations.softsign,
        "Sqrt": pointwise.sqrt,
        "Tan": pointwise.tan,
        "Tanh": pointwise.tanh,
    },
    2: {
        "Add": pointwise.add,
        "And": logic.bitwise_and,
        "BitwiseAnd": logic.bitwise_and,
        "BitwiseOr": logic.bitwise_or,
        "BitwiseXor": logic.bitwise_xor,
        "Div": pointwise.divide,
        "Equal": logic.equal,
        "Greater": logic.greater,
        "GreaterOrEqual": logic.greater_equal,
        "Less": logic.less,
        "LessOrEqual": logic.less_equal,
        "Mul": pointwise.multiply,
        "Or": logic.bitwise_or,
        "PRelu": activations.leaky_relu,
        "Xor": logic.bitwise_xor,
    },
    3: {"Where": logic.where},
}
for _count, _table in _DIRECT.items():
    for _name, _operator in _table.items():
        maps(_name, _operator, _count)
maps("Elu", activations.elu, alpha=1.0)
maps("Gelu", activations.gelu, approximate="none")
maps("HardSigmoid", activations.hard_sigmoid, alpha=0.2, beta=0.5)
maps("IsInf", logic.is_inf, detect_negative=1, detect_positive=1)
maps("LeakyRelu", activations.leaky_relu, alpha=0.01)
maps("Selu", activations.elu, alpha=1.6732632, gamma=1.050701)
maps("Shrink", activations.shrink, lambd=0.5, bias=0.0)
maps("Swish", activations.swish, alpha=1.0)
maps("ThresholdedRelu", activations.threshold, alpha=1.0)


def _as_number(value: Value | None, other: Value) -> Any:
    """A constant that is one number beside `other`, as that number, so that code can specialise."""
    if value is None or value.data is None or value.data.size != 1 or value.ndim > other.ndim:
        return value
    return value.data.item()


@converts("Max", "Min")
def _extreme(node: Node) -> Any:
    operator = pointwise.maximum if node.proto.op_type == "Max" else pointwise.minimum
    return reduce(operator, node.all_inputs())


@converts("Sum", "Mean")
def _sum(node: Node) -> Any:
    terms = node.all_inputs()
    total = reduce(pointwise.add, map(widened, terms))
    return converted(total / len(terms) if node.proto.op_type == "Mean" else total, terms[0].dtype)


@converts("Pow")
def _pow(node: Node) -> Any:
    return pointwise.power(node.input(0), _as_number(node.input(1), node.input(0)))


@converts("Mod")
def _mod(node: Node) -> Any:
    operator = pointwise.fmod if node.attribute("fmod", 0) else pointwise.remainder
    return operator(node.input(0), node.input(1))


@converts("BitShift")
def _bit_shift(node: Node) -> Any:
    if (direction := node.attribute("direction")) not in ("LEFT", "RIGHT"):
        raise ModelError(f"the direction must be LEFT or RIGHT, got {direction!r}")
    operator = logic.shift_left if direction == "LEFT" else logic.shift_right
    return operator(node.input(0), node.input(1))


@converts("Erf")
def _erf(node: Node) -> Any:
    x = node.input(0)
    if x.dtype.is_float:
        return pointwise.erf(x)
    return pointwise.cast(pointwise.erf(pointwise.cast(x, "float64")), x.dtype)


@converts("Cast", "CastLike")
def _cast(node: Node) -> Any:
    x, code = node.input(0), node.attribute("to") if node.proto.op_type == "Cast" else None
    if narrow := node.narrow_type(1) if code is None else NARROW_TYPES.get(code):
        saturate = node.flag("saturate", True) or narrow.info.bits < 8
        return narrow.cast(x, saturate=saturate, mode=node.attribute("round_mode", "up"))
    # One that changes nothing is no place for a formula to round.
    return converted(x, node.input(1).dtype if code is None else element_type(code))


@converts("BitCast")
def _bit_cast(node: Node) -> Any:
    x, code, source = node.input(0), node.attribute("to"), node.narrow_type(0)
    target = NARROW_TYPES.get(code)
    bits = source.info.bits if source else x.dtype.bits
    if (source or target) and bits != (target.info.bits if target else element_type(code).bits):
        raise ArgumentTypeError(f"the type to cast to does not have the input's {bits} bits")
    x = source.to_bits(x) if source else x
    return target.from_bits(x) if target else pointwise.bitcast(x, element_type(code))


@converts("Clip")
def _clip(node: Node) -> Any:
    x = node.input(0)
    if node.opset >= 11:
        return pointwise.clip(x, _as_number(node.optional(1), x), _as_number(node.optional(2), x))
    largest = float(np.finfo(np.float32).max)
    return pointwise.clip(x, node.attribute("min", -largest), node.attribute("max", largest))


@converts("Celu")
def _celu(node: Node) -> Any:
    if (alpha := node.attribute("alpha", 1.0)) == 0:
        raise ModelError("alpha cannot be 0")
    return activations.elu(node.input(0), alpha, input_scale=1 / alpha)
