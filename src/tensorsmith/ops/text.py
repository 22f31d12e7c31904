"""Operators on sequences of tokens."""

from __future__ import annotations

from tensorsmith.errors import ShapeError
from tensorsmith.ir.build import all_of, cast
from tensorsmith.ir.dtype import INT32
from tensorsmith.ir.expr import Expr
from tensorsmith.lang.define import compute, reduce_axis
from tensorsmith.lang.reducers import sum_over
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.operator import operator
from tensorsmith.ops.validate import require_rank


@operator
def count_ngrams(tokens: Tensor, ngrams: Tensor, most_skipped: int = 0) -> Tensor:
    """How often each row of `ngrams` occurs along the last axis of `tokens`, with one number of
    other tokens, up to `most_skipped`, between all its neighbours."""
    require_rank(tokens, "the tokens", 1, float("inf"))
    require_rank(ngrams, "the n-grams", 2)
    *batch, length = tokens.shape
    count, n = ngrams.shape
    if not isinstance(n, int) or n < 1:
        raise ShapeError(f"the length of an n-gram must be a positive constant, got {n}")
    start, skipped = reduce_axis(length, "start"), reduce_axis(most_skipped + 1 if n > 1 else 1)

    def element(*indices: Expr) -> Expr:
        *row, which = indices
        places = [start + (skipped + 1) * at for at in range(n)]
        matches = (tokens(*row, place) == ngrams[which, at] for at, place in enumerate(places))
        return sum_over(cast(INT32, all_of(places[-1] < length, *matches)), axis=[skipped, start])

    return compute((*batch, count), element, "count_ngrams")
