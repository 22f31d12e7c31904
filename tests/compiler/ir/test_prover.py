"""Intervals and proofs, against trying every value of the variables."""

import pytest
from random_indices import d, i, j, k, n, random_index, random_place, seeded, value

from tensorsmith.compiler.ir.build import minimum
from tensorsmith.compiler.ir.simplify import Simplifier


@seeded(200)
def test_an_interval_holds_every_value(random):
    simplifier, holds = random_place(random)
    index = random_index(random, 3)
    low, high = simplifier.interval(index)
    assert ((low <= value(index)) & (value(index) <= high))[holds].all(), index


@seeded(300)
def test_what_is_only_just_false_is_not_proved(random):
    simplifier, holds = random_place(random)
    index = random_index(random, 2) - random_index(random, 2)
    if holds.any():
        reached = value(index)[holds]
        assert not simplifier.proves(index > int(reached.min())), index
        assert not simplifier.proves(index < int(reached.max())), index


@pytest.mark.parametrize(
    ("facts", "claim"),
    [
        ([], i * 4 + j < n * 4),
        ([], k - i < d),
        ([], n // d * d <= n),
        ([i < n // 4], i * 4 + j < n),
        ([j < n % 4], n // 4 * 4 + j < n),
        ([j < minimum(4, n - i * 4)], i * 4 + j < n),
    ],
)
def test_what_tiles_rely_on(facts, claim):
    assert Simplifier().assuming(*facts).proves(claim)
