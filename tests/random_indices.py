"""Random index expressions, and their values at every point of a small space of variables."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorsmith.compiler.ir.build import (
    all_of,
    any_of,
    as_index,
    logical_not,
    maximum,
    minimum,
    select,
)
from tensorsmith.compiler.ir.expr import ONE, TRUE, ZERO, Const, Select, Var
from tensorsmith.compiler.ir.simplify import Simplifier

n, d, free = Var("n", start=ZERO), Var("d", start=ONE), Var("free")
i = Var("i", start=ZERO, stop=n)
j = Var("j", start=ZERO, stop=as_index(4))
k = Var("k", start=i - 1, stop=i + d)
RANGES = {n: (0, 10), d: (1, 4), free: (-5, 6), i: (0, 9), j: (0, 4), k: (-1, 11)}
COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne}
_OPERATORS = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    **COMPARISONS,
}


def _all_points():
    grids = np.meshgrid(*(np.arange(*ends) for ends in RANGES.values()))
    at = dict(zip(RANGES, grids, strict=True))
    valid = (at[i] < at[n]) & (at[i] - 1 <= at[k]) & (at[k] < at[i] + at[d])
    return {var: values[valid] for var, values in at.items()}


POINTS = _all_points()


def seeded(examples):
    """Runs a test many times, each with another generator as `random`."""
    seeds = given(random=st.randoms(use_true_random=True))
    return lambda test: settings(max_examples=examples)(seeds(test))


@np.errstate(divide="ignore")  # Where the facts fail, a simplified divisor may be zero.
def value(expr):
    match expr:
        case int():
            return np.full(len(POINTS[n]), expr)
        case Var():
            return POINTS[expr]
        case Const():
            return value(expr.value)
        case Select():
            return np.where(*map(value, expr.children))
    return _OPERATORS[expr.op](*map(value, expr.children))


def random_index(random, depth, variables=(*RANGES, i, j)):
    if depth == 0 or random.random() < 0.1:
        return random.choice([*variables, as_index(random.randint(-4, 9))])
    a, b = (random_index(random, less, variables) for less in (depth - 1, random.randrange(depth)))
    divisor = random.choice([2, 3, 4, 4, 6, 8, -3, d, d, n, 2 * d, d + 1, n * d, -d])
    forms = [
        *(a + b, a + b, a - b, a * b, a * random.choice([-2, -1, 2, 3, 4, 8])),
        *(a // divisor, a % divisor, a * divisor + b, a // divisor * divisor + a % divisor),
        *(minimum(a, b), maximum(a, b), select(a < b, b - a, j), a + random.randint(-4, 9)),
    ]
    return random.choice(forms)


def random_condition(random, depth):
    if depth and random.random() < 0.2:
        a, b = random_condition(random, depth - 1), random_condition(random, depth - 1)
        return random.choice([all_of(a, b), any_of(a, b), logical_not(a)])
    compare = random.choice(list(COMPARISONS.values()))
    return compare(random_index(random, depth), random_index(random, 1))


def random_place(random):
    """A simplifier that has some facts, and the points at which those hold."""
    facts = [random_condition(random, random.randint(0, 2)) for _ in range(random.randint(0, 3))]
    simplifier = Simplifier()
    for fact in facts:
        simplifier = simplifier.assuming(fact)
    return simplifier, np.all([value(fact) for fact in [TRUE, *facts]], axis=0)
