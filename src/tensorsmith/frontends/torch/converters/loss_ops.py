"""The losses whose decompositions in PyTorch pass what eager refuses, or give another answer."""

from __future__ import annotations

from typing import Any

from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.dtype import INT64
from tensorsmith.compiler.ir.sizes import product
from tensorsmith.compiler.ops import indexing, logic, pointwise, reductions, scans
from tensorsmith.compiler.ops.movement import reshape
from tensorsmith.compiler.ops.precision import widened
from tensorsmith.frontends.torch.call import Call, converts

_NONE, _MEAN = 0, 1


def _reduced(losses: Value, reduction: int) -> Any:
    if reduction == _NONE:
        return losses
    return reductions.mean(losses) if reduction == _MEAN else reductions.sum(losses)


def _rows(x: Value) -> Any:
    return reshape(x, (product(x.shape[:-1]), product(x.shape[-1:])))


@converts("binary_cross_entropy")
def _binary_cross_entropy(
    call: Call, x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Any:
    p, t = (indexing.within(widened(one), 0, 1, "a probability") for one in (x, target))
    yes, no = (pointwise.maximum(log, -100) for log in (pointwise.log(p), pointwise.log1p(-p)))
    losses = (t - 1) * no - t * yes
    return _reduced(losses * call.tensor(weight, p.dtype) if weight else losses, reduction)


@converts("multilabel_margin_loss_forward")
def _multilabel_margin(call: Call, x: Value, target: Value, reduction: int) -> Any:
    scores = _rows(widened(x))
    rows, count = scores.shape
    labels = indexing.within(_rows(target), -1, count - 1, "a target")
    # A row's labels end at its first -1.
    has_ended = logic.greater(scans.cumsum(call.tensor(logic.less(labels, 0), INT64), 1), 0)
    column = (rows, count, 1)
    named = reshape(logic.where(has_ended, -1, labels), column)
    matches = logic.equal(named, call.sizing.arange(0, count, 1, INT64))
    is_right = reductions.max(call.tensor(matches, scores.dtype), 1, keepdims=True)
    right = reshape(indexing.gather_elements(scores, labels, 1), column)
    gaps = 1 - right + reshape(scores, (rows, 1, count))
    # Unlike `relu`, this takes NaN for no violation.
    terms = logic.where(logic.greater(gaps, 0), gaps, 0)
    is_skipped = logic.bitwise_or(reshape(has_ended, column), logic.greater(is_right, 0))
    losses = reductions.mean(reductions.sum(logic.where(is_skipped, 0, terms), 1), 1)
    total = _reduced(reshape(losses, x.shape[:-1]), reduction)
    return total, reshape(is_right, target.shape)
