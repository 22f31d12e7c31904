"""Einstein summation, as a sequence of products of two operands each."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tensorsmith.common.errors import ArgumentError, ShapeError
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.sizes import estimate, format_shape
from tensorsmith.compiler.lang.define import compute, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import sum_over
from tensorsmith.compiler.ops.broadcasting import broadcast_indices, broadcast_shape
from tensorsmith.compiler.ops.operator import operator, require_equal
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.compiler.ops.validate import common_dtype

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True, eq=False)
class _Term:
    """A tensor with a label for each axis. An ellipsis has the labels -1, -2... from its end."""

    tensor: Tensor
    labels: Sequence[str]


@operator
def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """As `numpy.einsum`: the sum, over the labels that the result lacks, of the product."""
    dtype = common_dtype(*operands)
    terms, result = _parse(equation, list(map(widened, operands)))
    sizes = _sizes(terms)

    def wanted(merged: Sequence[_Term]) -> list[str]:
        """The labels of `merged` that are still needed once it has become one term."""
        needed = {label for term in terms if term not in merged for label in term.labels}
        labels = dict.fromkeys(label for term in merged for label in term.labels)
        return [label for label in labels if label in needed or label in result]

    def cost(pair: Sequence[_Term]) -> int:
        labels = {label for term in pair for label in term.labels}
        return math.prod(estimate(sizes[label]) for label in labels)

    if len(terms) > 1:
        terms = [
            term if set(keep := wanted([term])) == set(term.labels) else _sum([term], keep, sizes)
            for term in terms
        ]
    while len(terms) > 2:
        pair = min(itertools.combinations(terms, 2), key=cost)
        terms = [_sum(pair, wanted(pair), sizes), *(term for term in terms if term not in pair)]
    return converted(_sum(terms, result, sizes).tensor, dtype)


def _sum(terms: Sequence[_Term], labels: Sequence[str], sizes: Mapping[str, Dim]) -> _Term:
    others = dict.fromkeys(label for term in terms for label in term.labels if label not in labels)
    summed = {label: reduce_axis(sizes[label]) for label in others}

    def element(*indices: Expr) -> Expr:
        index = dict(zip(labels, indices, strict=True)) | summed

        def factor(term: _Term) -> Expr:
            place, full = [index[k] for k in term.labels], [sizes[k] for k in term.labels]
            return term.tensor(*broadcast_indices(term.tensor.shape, place, full))

        value = reduce(lambda a, b: a * b, map(factor, terms))
        return sum_over(value, axis=list(summed.values())) if summed else value

    return _Term(compute([sizes[label] for label in labels], element, "einsum"), labels)


def _sizes(terms: Sequence[_Term]) -> dict[str, Dim]:
    """The size of each label. It broadcasts between operands, but not along a diagonal."""
    sizes: dict[str, Dim] = {}
    for term in terms:
        own: dict[str, Dim] = {}
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            require_equal(size, own.setdefault(label, size), f"the size of the repeated {label}")
        for label, size in own.items():
            (sizes[label],) = broadcast_shape([sizes.get(label, 1)], [size])
    return sizes


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise ArgumentError(f"{equation!r} has {len(texts)} terms for {len(operands)} operands")
    terms = []
    for text, x in zip(texts, operands, strict=True):
        labels = _labels(text, x.ndim - len(text.replace("...", "")))
        if len(labels) != x.ndim:
            raise ShapeError(f"the term {text!r} does not fit the shape {format_shape(x.shape)}")
        terms.append(_Term(x, labels))
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(k for k in counts if k.isalpha() and counts[k] == 1))
    result = _labels(right, sum(not label.isalpha() for label in counts))
    if len(set(result)) < len(result) or not counts.keys() >= set(result):
        raise ArgumentError(f"the result of {equation!r} repeats a label or has a new one")
    return terms, result


def _labels(text: str, hidden: int) -> list[str]:
    match = _TERM.fullmatch(text)
    if match is None:
        raise ArgumentError(f"the term {text!r} is not letters with at most one ellipsis")
    before, ellipsis, after = match.groups()
    return [*before, *map(str, range(-hidden if ellipsis else 0, 0)), *after]
