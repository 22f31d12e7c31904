"""ONNX's reductions, running totals and losses."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler.ir.sizes import static_shape
from tensorsmith.compiler.ops import reductions, scans
from tensorsmith.compiler.ops.losses import negative_log_likelihood
from tensorsmith.compiler.ops.normalization import log_softmax
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.frontends.onnx.node import CONVERTERS, Node, converts, maps

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceL1": partial(reductions.norm, order=1),
    "ReduceL2": reductions.norm,
    "ReduceLogSum": reductions.log_sum,
    "ReduceLogSumExp": reductions.log_sum_exp,
    "ReduceMax": reductions.max,
    "ReduceMean": reductions.mean,
    "ReduceMin": reductions.min,
    "ReduceProd": reductions.prod,
    "ReduceSum": reductions.sum,
    "ReduceSumSquare": reductions.sum_of_squares,
}


def _reduction(operator: Callable[..., Any], node: Node) -> Any:
    given, since = node.optional(1), 13 if node.proto.op_type == "ReduceSum" else 18
    is_empty = given is not None and static_shape(given.shape) == (0,)
    axes = None if is_empty else node.integers("axes", 1, since)
    if not axes:
        # Reducing no axis still applies the rest of the formula, such as a square.
        axes = [] if node.attribute("noop_with_empty_axes", 0) else None
    return operator(node.input(0), axes, keepdims=node.flag("keepdims", True))


CONVERTERS.update({name: partial(_reduction, operator) for name, operator in _REDUCTIONS.items()})


@converts("ArgMax", "ArgMin")
def _position(node: Node) -> Any:
    operator = reductions.argmax if node.proto.op_type == "ArgMax" else reductions.argmin
    return operator(
        node.input(0),
        node.attribute("axis", 0),
        keepdims=node.flag("keepdims", True),
        last=node.flag("select_last_index"),
    )


@converts("CumSum", "CumProd")
def _running_total(node: Node) -> Any:
    axes = node.integers("axis", 1, since=11) or []
    if len(axes) != 1:
        raise ModelError(f"expected one axis, got {len(axes)}")
    operator = scans.cumsum if node.proto.op_type == "CumSum" else scans.cumprod
    exclusive, reverse = (node.flag(name) for name in ("exclusive", "reverse"))
    return operator(node.input(0), axes[0], exclusive, reverse)


maps("LogCumSumExp", scans.log_cumsum_exp, axis=0)


def _loss(node: Node, x: Any) -> Any:
    weight = node.optional(2)
    loss = negative_log_likelihood(
        x,
        node.input(1),
        None if weight is None else converted(weight, x.dtype),
        node.attribute("ignore_index", None),
        node.attribute("reduction", "mean"),
    )
    return converted(loss, node.input(0).dtype)


@converts("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(node: Node) -> Any:
    return _loss(node, node.input(0))


@converts("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(node: Node) -> Any:
    logarithms = log_softmax(widened(node.input(0)), axis=1)
    return _loss(node, logarithms), converted(logarithms, node.input(0).dtype)
