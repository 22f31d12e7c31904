"""Spans, against trying every value of the variables."""

from random_indices import POINTS, free, i, j, k, n, random_index, seeded, value

from tensorsmith.compiler.ir.bounds import is_affine, span_of
from tensorsmith.compiler.ir.simplify import Simplifier


@seeded(200)
def test_a_span_holds_every_value(random):
    index, running = random_index(random, 3), random.choice([{j}, {k}, {i, k}, {i, j, k}])
    if span := span_of(index, running, Simplifier()):
        assert running.isdisjoint(span.first.variables | span.last.variables)
        assert (value(span.first) <= value(index)).all(), index
        assert (value(index) <= value(span.last)).all(), index


@seeded(30)
def test_an_affine_index_reaches_both_ends(random):
    index = i * random.randint(-3, 3) + j * random.choice([-2, 1, n, -n]) + free
    assert is_affine(index, {i, j}, Simplifier())
    span = span_of(index, {i, j}, Simplifier())
    here = (POINTS[n] == random.randint(1, 9)) & (POINTS[free] == random.randint(-5, 5))
    assert (value(span.first)[here] == value(index)[here].min()).all(), index
    assert (value(span.last)[here] == value(index)[here].max()).all(), index


def test_a_stride_that_is_a_difference_keeps_the_span_exact():
    simplify = Simplifier().assuming(n > 0)
    span = span_of(i * (n - 1), {i}, simplify)
    assert span.first is simplify(i.start * (n - 1))
