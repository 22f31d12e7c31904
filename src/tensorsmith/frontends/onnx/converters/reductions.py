"""ONNX's reductions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorsmith.frontends.onnx.node import CONVERTERS, Node, converts
from tensorsmith.ops import reductions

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
    axes = node.integers("axes", 1, since=13 if node.proto.op_type == "ReduceSum" else 18)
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
