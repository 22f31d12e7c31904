"""Finds the first place in a model at which two engines part."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache

from tensorsmith.measure.comparison import Comparison


def first_difference(
    lives: Mapping[str, range], compare: Callable[[Collection[str]], Iterable[Comparison]]
) -> Comparison | None:
    """Each named result `lives` from the step that makes it to the last step that reads it.

    `compare` compiles a model that shows some of them, and judges those in the order of the steps.
    """

    @cache
    def among(names: frozenset[str]) -> Comparison | None:
        return next((x for x in compare(names) if not x.agrees), None) if names else None

    def after(step: int) -> Comparison | None:
        return among(frozenset(name for name, life in lives.items() if step in life))

    if found := among(frozenset(lives)):
        return found
    # What is shown is not fused, so a fault of fusion appears only if little is shown.
    steps = range(max((life.stop for life in lives.values()), default=0))
    return after(bisect_left(steps, True, key=lambda step: after(step) is not None))
