"""MXNet's activations, arithmetic and reductions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ops import activations, pointwise
from tensorsmith.compiler.ops.validate import normal_axes
from tensorsmith.frontends.mxnet.symbol_node import Node, converts

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ACTIVATIONS = {
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "softrelu": activations.softplus,
    "softsign": activations.softsign,
    "tanh": ops.tanh,
}
_UNARY: dict[str, Callable[[Value], Any]] = {
    **_ACTIVATIONS,
    **dict.fromkeys(("_copy", "identity", "BlockGrad", "LinearRegressionOutput"), lambda x: x),
    "LogisticRegressionOutput": ops.sigmoid,
    "abs": pointwise.absolute,
    "erf": pointwise.erf,
    "exp": ops.exp,
    "log": pointwise.log,
    "negative": ops.negative,
    "rsqrt": pointwise.rsqrt,
    "sqrt": ops.sqrt,
    "square": lambda x: x * x,
}
# Each with its names for two tensors, for a tensor and a number, and for a number and a tensor.
_BINARY = {
    ops.add: ("elemwise_add broadcast_add _Plus _plus", "_plus_scalar", ""),
    ops.subtract: ("elemwise_sub broadcast_sub _Minus _minus", "_minus_scalar", "_rminus_scalar"),
    ops.multiply: ("elemwise_mul broadcast_mul _Mul _mul", "_mul_scalar", ""),
    ops.divide: ("elemwise_div broadcast_div _Div _div", "_div_scalar", "_rdiv_scalar"),
    ops.maximum: ("_maximum broadcast_maximum", "_maximum_scalar", ""),
    ops.minimum: ("_minimum broadcast_minimum", "_minimum_scalar", ""),
    pointwise.power: ("_power broadcast_power", "_power_scalar", "_rpower_scalar"),
}


def _direct(function: Callable[..., Any], count: int, node: Node) -> Any:
    return function(*map(node.input, range(count)))


def _with_number(function: Callable[..., Any], order: int, node: Node) -> Any:
    return function(*(node.input(0), node.real("scalar"))[::order])


def _reduction(function: Callable[..., Any], node: Node) -> Any:
    x = node.input(0)
    axes = normal_axes(node.integers("axis", None), x.ndim)
    if node.flag("exclude") and node.integers("axis", None):
        axes = tuple(axis for axis in range(x.ndim) if axis not in axes)
    y = function(x, axes, keepdims=node.flag("keepdims"))
    return y if y.ndim else ops.reshape(y, [1])  # MXNet has no tensors without axes.


for _name, _function in _UNARY.items():
    converts(_name)(partial(_direct, _function, 1))
for _function, (_tensors, _number_last, _number_first) in _BINARY.items():
    converts(*_tensors.split())(partial(_direct, _function, 2))
    converts(*_number_last.split())(partial(_with_number, _function, 1))
    converts(*_number_first.split())(partial(_with_number, _function, -1))
for _function in (ops.max, ops.mean, ops.min, ops.sum):
    converts(_function.name)(partial(_reduction, _function))


@converts("add_n", "ElementWiseSum")
def _add_n(node: Node) -> Any:
    return reduce(ops.add, node.all_inputs())


@converts("Activation")
def _activation(node: Node) -> Any:
    return node.choice("act_type", _ACTIVATIONS)(node.input(0))


@converts("LeakyReLU")
def _leaky_relu(node: Node) -> Any:
    x, slope = node.input(0), node.real("slope", 0.25)
    per_channel = [-1] + [1] * (x.ndim - 2)
    kinds: dict[str, Callable[[], Any]] = {
        "leaky": lambda: activations.leaky_relu(x, slope),
        "prelu": lambda: activations.leaky_relu(x, ops.reshape(node.input(1), per_channel)),
        "elu": lambda: activations.elu(x, slope),
        "selu": lambda: activations.elu(x, _SELU_ALPHA, _SELU_SCALE),
        "gelu": lambda: activations.gelu(x),
    }
    return node.choice("act_type", kinds, "leaky")()


@converts("hard_sigmoid")
def _hard_sigmoid(node: Node) -> Any:
    return activations.hard_sigmoid(node.input(0), node.real("alpha", 0.2), node.real("beta", 0.5))


@converts("clip")
def _clip(node: Node) -> Any:
    return pointwise.clip(node.input(0), node.real("a_min"), node.real("a_max"))


@converts("Cast", "cast", "amp_cast")
def _cast(node: Node) -> Any:
    return ops.cast(node.input(0), node.text("dtype"))
