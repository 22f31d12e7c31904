"""Operators on sequences of tokens."""

from __future__ import annotations

from tensorsmith.common.errors import ShapeError
from tensorsmith.compiler.ir.build import all_of, cast
from tensorsmith.compiler.ir.dtype import INT32
from tensorsmith.compiler.ir.expr import Expr
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import sum_over
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.ops.validate import require_rank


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
