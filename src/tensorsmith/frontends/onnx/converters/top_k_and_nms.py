"""ONNX's operators that pick the best."""

from __future__ import annotations

from typing import Any

from tensorsmith.compiler import ops
from tensorsmith.compiler.ops.sorting import list_boxes, suppress_boxes, top_k
from tensorsmith.frontends.onnx.converters.resize_and_sample import unless_empty
from tensorsmith.frontends.onnx.node import Node, converts


@converts("TopK")
def _top_k(node: Node) -> Any:
    k = node.attribute("k") if node.opset < 10 else node.size(1)
    return top_k(node.input(0), k, node.attribute("axis", -1), node.flag("largest", True))


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Any:
    limit, overlap, least_score = (
        default if unless_empty(node.optional(at)) is None else node.scalar(at)
        for at, default in enumerate([0, 0.0, None], start=2)
    )
    centred = node.flag("center_point_box")
    kept, counts = suppress_boxes(
        node.input(0), node.input(1), limit, overlap, least_score, centred
    )
    (total,) = node.sizing.sizes(ops.sum(counts))
    return list_boxes(kept, counts, total)
