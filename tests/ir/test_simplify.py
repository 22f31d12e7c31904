"""The simplifier, the prover and bounds, against trying every value of the variables."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorsmith.ir.bounds import span_of
from tensorsmith.ir.build import as_index, maximum, minimum, select
from tensorsmith.ir.expr import ONE, TRUE, ZERO, Binary, Compare, Const, Select, Var
from tensorsmith.ir.semantics import apply
from tensorsmith.ir.simplify import Simplifier, simplify

n, d, free = Var("n", start=ZERO), Var("d", start=ONE), Var("free")
i = Var("i", start=ZERO, stop=n)
j = Var("j", start=ZERO, stop=as_index(4))
k = Var("k", start=i - 1, stop=i + d)
RANGES = {n: (0, 10), d: (1, 4), free: (-5, 6), i: (0, 9), j: (0, 4), k: (-1, 11)}
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne]


def all_points():
    grids = np.meshgrid(*(np.arange(*ends) for ends in RANGES.values()))
    at = dict(zip(RANGES, grids, strict=True))
    valid = (at[i] < at[n]) & (at[i] - 1 <= at[k]) & (at[k] < at[i] + at[d])
    return {var: values[valid] for var, values in at.items()}


POINTS = all_points()


def value(expr):
    match expr:
        case Var():
            return POINTS[expr]
        case Const():
            return np.full(len(POINTS[n]), expr.value)
        case Select():
            return np.where(*map(value, expr.children))
    assert isinstance(expr, Binary | Compare)
    return apply(expr, [value(child) for child in expr.children])


def random_index(random, depth):
    if depth == 0 or random.random() < 0.1:
        return random.choice([*RANGES, i, j, as_index(random.randint(-4, 9))])
    a, b = random_index(random, depth - 1), random_index(random, random.randrange(depth))
    divisor = random.choice([2, 3, 4, 4, 6, 8, -3, d, d, n, 2 * d, d + 1, n * d, -d])
    forms = [
        *(a + b, a + b, a - b, a * b, a * random.choice([-2, -1, 2, 3, 4, 8])),
        *(a // divisor, a % divisor, a * divisor + b, a // divisor * divisor + a % divisor),
        *(minimum(a, b), maximum(a, b), select(a < b, b - a, j), a + random.randint(-4, 9)),
    ]
    return random.choice(forms)


def random_condition(random, depth):
    return random.choice(COMPARISONS)(random_index(random, depth), random_index(random, 1))


def random_place(random):
    """A simplifier that has some facts, and the points at which those hold."""
    facts = [random_condition(random, random.randint(0, 2)) for _ in range(random.randint(0, 3))]
    return Simplifier().assuming(*facts), np.all([value(fact) for fact in [TRUE, *facts]], axis=0)


def check_values(random):
    simplifier, holds = random_place(random)
    index = random_index(random, 3)
    for expr in (index, random_condition(random, 2)):
        assert (value(simplifier(expr)) == value(expr))[holds].all(), expr
    low, high = simplifier.interval(index)
    assert ((low <= value(index)) & (value(index) <= high))[holds].all(), index


def check_proofs(random):
    simplifier, holds = random_place(random)
    index = random_index(random, 2) - random_index(random, 2)
    if holds.any():
        # The claims that are only just false.
        reached = value(index)[holds]
        assert not simplifier.proves(index > int(reached.min())), index
        assert not simplifier.proves(index < int(reached.max())), index


def check_spans(random):
    index, running = random_index(random, 3), random.choice([{j}, {k}, {i, k}, {i, j, k}])
    if span := span_of(index, running, Simplifier()):
        assert running.isdisjoint(span.first.variables | span.last.variables)
        assert (value(span.first) <= value(index)).all(), index
        assert (value(index) <= value(span.last)).all(), index


@pytest.mark.parametrize("check", [check_values, check_proofs, check_spans])
@settings(max_examples=300)
@given(random=st.randoms(use_true_random=True))
def test_against_brute_force(check, random):
    check(random)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ((i * 4 + j) // 4, i),
        ((i * 4 + j) % 4, j),
        (free // 8 * 8 + free % 8, free),
        ((free * n + i) // n, free),
        (minimum(i + 1, n), i + 1),
        (free // 2 // 3, free // 6),
    ],
)
def test_what_schedules_rely_on(index, expected):
    assert simplify(index) is simplify(expected)
