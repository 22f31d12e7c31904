"""The simplifier, against trying every value of the variables."""

import pytest
from random_indices import (
    free,
    i,
    j,
    n,
    random_condition,
    random_index,
    random_place,
    seeded,
    value,
)

from tensorsmith.compiler.ir.build import minimum
from tensorsmith.compiler.ir.expr import Var
from tensorsmith.compiler.ir.simplify import Simplifier, simplify
from tensorsmith.compiler.ir.traverse import substitute


@seeded(300)
def test_values_are_kept(random):
    simplifier, holds = random_place(random)
    for expr in (random_index(random, 3), random_condition(random, 2)):
        assert (value(simplifier(expr)) == value(expr))[holds].all(), expr


@seeded(100)
def test_binding_is_substitution(random):
    simplifier, holds = random_place(random)
    x, y = Var("x"), Var("y")
    values = {x: random_index(random, 1), y: random_index(random, 0)}
    index = random_index(random, 3, (x, x, y, i, j))
    bound = simplifier.binding(x, values[x]).binding(y, values[y])
    assert (value(bound(index)) == value(substitute(index, values)))[holds].all(), index


@seeded(100)
def test_facts_stay_in_their_branch(random):
    outer, holds = random_place(random)
    condition, index = random_condition(random, 1), random_index(random, 2)
    then, otherwise = outer.branches(condition)
    for simplifier, where in (
        (then, value(condition)),
        (otherwise, ~value(condition)),
        (outer, True),
    ):
        for expr in (condition, index):
            assert (value(simplifier(expr)) == value(expr))[holds & where].all(), expr


@seeded(50)
def test_a_result_does_not_depend_on_earlier_questions(random):
    fact, exprs = random_condition(random, 1), [random_index(random, 2) for _ in range(4)]
    exprs += [a < b + step for a in exprs[:2] for b in exprs[2:] for step in (0, 1)]
    used = Simplifier().assuming(fact)
    for expr in exprs:
        assert used(expr) is Simplifier().assuming(fact)(expr), expr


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
