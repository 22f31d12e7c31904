"""TensorFlow Lite's operators that pick boxes. Results of a fixed size end in zeros."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import FLOAT32, INT32, INT64
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.sizes import larger, smaller
from tensorsmith.compiler.ops import indexing, logic, movement, pointwise, reductions
from tensorsmith.compiler.ops.slicing import narrow
from tensorsmith.compiler.ops.sorting import suppress_boxes, top_k
from tensorsmith.frontends.tflite.flatbuffer import flex_numbers
from tensorsmith.frontends.tflite.step import Step, converts

_COUNTS = ("max_detections", "num_classes", "max_classes_per_detection", "detections_per_class")
_REALS = ("nms_iou_threshold", "nms_score_threshold", "y_scale", "x_scale", "h_scale", "w_scale")


def _resized(x: Value, size: Dim) -> Any:
    """The first `size` columns, with zeros for those that are missing."""
    x = narrow(x, 1, 0, smaller(size, x.shape[1]))
    return ops.pad(x, [(0, 0), (0, larger(size - x.shape[1], 0))])


def _suppress(
    step: Step, boxes: Value, scores: Value, limit: Dim, overlap: Any, least: Any
) -> tuple[Value, Value]:
    """For each row of `scores`, the indices of `limit` boxes, and which of those are valid."""
    kept, counts = suppress_boxes(
        *(movement.stack([x]) for x in (boxes, scores)), limit, overlap, least
    )
    valid = logic.less(step.sizing.arange(0, limit, 1, INT64), ops.transpose(counts, (1, 0)))
    return logic.where(valid, _resized(movement.squeeze(kept, [0]), limit), 0), valid


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(step: Step) -> Any:
    scores, (limit,) = step.input(1, 1), step.sizes(2, 1)
    if step.has(5) and step.known(5).any():
        raise UnsupportedError("soft suppression is not supported")
    # Here a box goes even if it overlaps by just the limit.
    overlap = step.scalar(3)
    if isinstance(overlap, float):
        overlap = float(np.nextafter(np.float32(overlap), np.float32(0)))
    found = _suppress(
        step, step.input(0, 2), movement.stack([scores]), limit, overlap, step.scalar(4)
    )
    kept, valid = (movement.squeeze(x, [0]) for x in found)
    their_scores = [logic.where(valid, ops.gather(ops.pad(scores, [(0, 1)]), kept), 0)]
    count = reductions.sum(ops.cast(valid, INT32))
    return ops.cast(kept, INT32), *their_scores * step.has(5), count


def _settings(step: Step) -> dict[str, Any]:
    found = {"detections_per_class": 100, **flex_numbers(step.operator.custom.tobytes())}
    for name in (*_COUNTS, *_REALS):
        if name not in found or (name in _COUNTS and not 1 <= found[name] < 2**31):
            raise ModelError(f"its option {name!r} is missing or invalid")
    if found["max_classes_per_detection"] != 1:
        raise UnsupportedError("several classes for one detection are not supported")
    with np.errstate(over="ignore"):
        found |= {name: np.float32(found[name]) for name in _REALS}
    return found | {name: int(found[name]) for name in _COUNTS}


def _decoded(offsets: Value, anchors: Value, settings: dict[str, Any]) -> Any:
    """Both are a centre and then sizes, each down and then across. The result is two corners."""
    offsets = narrow(offsets, 1, 0, 4) / np.array([settings[name] for name in _REALS[2:]])
    (shift, growth), (place, size) = (
        [narrow(x, 1, at, 2) for at in (0, 2)] for x in (offsets, anchors)
    )
    centre, half = shift * size + place, 0.5 * pointwise.exp(growth) * size
    return ops.concatenate([centre - half, centre + half], 1)


@converts("TFLite_Detection_PostProcess")
def _detection_post_process(step: Step) -> Any:
    """The end of an SSD or an EfficientDet. It gives boxes, classes, scores and their number."""
    settings = _settings(step)
    most, classes = settings["max_detections"], settings["num_classes"]
    offsets, scores = (movement.squeeze(step.input(at, 3), [0]) for at in (0, 1))
    boxes = _decoded(offsets, step.input(2, 2), settings)
    # A first class that is not counted is the background.
    scores = narrow(scores, 1, step.sizing.size(scores.shape[1] - classes), classes)
    least = np.nextafter(settings["nms_score_threshold"], np.float32(-np.inf))
    limits = float(settings["nms_iou_threshold"]), float(least)
    if settings.get("use_regular_nms"):
        each, scores = settings["detections_per_class"], ops.transpose(scores, (1, 0))
        kept, valid = _suppress(step, boxes, scores, each, *limits)
        scores = logic.where(valid, indexing.gather_elements(scores, kept, 1), -np.inf)
        scores, order = top_k(ops.reshape(scores, (1, -1)), min(most, classes * each))
        kept, valid = (ops.gather(ops.reshape(x, (-1,)), order) for x in (kept, valid))
        labels = pointwise.floor_divide(order, each)
        kept, valid, scores, labels = (_resized(x, most) for x in (kept, valid, scores, labels))
    else:
        labels, scores = reductions.argmax(scores, 1), reductions.max(scores, 1)
        kept, valid = _suppress(step, boxes, movement.stack([scores]), most, *limits)
        labels, scores = ops.gather(labels, kept), ops.gather(scores, kept)
    return (
        logic.where(ops.reshape(valid, (1, most, 1)), ops.gather(boxes, kept), 0),
        logic.where(valid, ops.cast(labels, FLOAT32), 0),
        logic.where(valid, scores, 0),
        reductions.sum(ops.cast(valid, FLOAT32), 1),
    )
