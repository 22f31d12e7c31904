"""ONNX's reductions, running totals and losses."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorsmith.errors import ModelError
from tensorsmith.frontends.onnx.node import CONVERTERS, Node, converts
from tensorsmith.ir.sizes import static_shape
from tensorsmith.ops import reductions, scans
from tensorsmith.ops.losses import negative_log_likelihood
from tensorsmith.ops.normalization import log_softmax
from tensorsmith.ops.precision import converted, widened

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
    return operator(node.input(0), axes, keepdims=bool(node.attribute("keepdims", 1)))


CONVERTERS.update({name: partial(_reduction, operator) for name, operator in _REDUCTIONS.items()})


@converts("ArgMax", "ArgMin")
def _position(node: Node) -> Any:
    operator = reductions.argmax if node.proto.op_type == "ArgMax" else reductions.argmin
    return operator(
        node.input(0),
        node.attribute("axis", 0),
        keepdims=bool(node.attribute("keepdims", 1)),
        last=bool(node.attribute("select_last_index", 0)),
    )


@converts("CumSum", "CumProd")
def _running_total(node: Node) -> Any:
    axes = node.integers("axis", 1, since=11) or []
    if len(axes) != 1:
        raise ModelError(f"expected one axis, got {len(axes)}")
    operator = scans.cumsum if node.proto.op_type == "CumSum" else scans.cumprod
    exclusive, reverse = (bool(node.attribute(name, 0)) for name in ("exclusive", "reverse"))
    return operator(node.input(0), axes[0], exclusive, reverse)


@converts("LogCumSumExp")
def _log_cumsum_exp(node: Node) -> Any:
    return scans.log_cumsum_exp(node.input(0), node.attribute("axis", 0))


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
