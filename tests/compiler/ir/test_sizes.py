"""The algebra of sizes, against NumPy's arithmetic."""

import numpy as np
from random_indices import d, free, j, n, random_index, seeded, value

from tensorsmith.compiler.ir import sizes


def random_size(random):
    return random.choice([random.randint(0, 9), random_index(random, 2, (n, n, d))])


@seeded(100)
def test_arithmetic(random):
    a, b = random_size(random), random_size(random)
    divisor, multiple = random.choice([1, 3, 8, d, d + 1]), random.randint(1, 8)
    x, y = value(a), value(b)
    assert (value(sizes.normal(a)) == x).all()
    assert (value(sizes.product([a, b, multiple])) == x * y * multiple).all()
    assert (value(sizes.ceil_divide(a, divisor)) == -(-x // value(divisor))).all()
    assert (value(sizes.round_up(a, multiple)) == x + -x % multiple).all()
    assert (value(sizes.smaller(a, b)) == np.minimum(x, y)).all()
    assert (value(sizes.larger(a, b)) == np.maximum(x, y)).all()


@seeded(100)
def test_comparisons_hold_at_every_size(random):
    a, b = random_size(random), random_size(random)
    assert not sizes.same_size(a, b) or (value(a) == value(b)).all()
    assert not sizes.different_size(a, b) or (value(a) != value(b)).all()
    assert sizes.same_size(a * (b + 1), b * a + a)
    assert sizes.different_size(a + d, a)


@seeded(50)
def test_ravel_undoes_unravel(random):
    shape = [random.choice([2, 3, 4, d, d + 1]) for _ in range(random.randint(1, 4))]
    position = random.choice([free, n * 4 + j])
    indices = sizes.unravel(position, shape)
    assert (value(sizes.normal(sizes.ravel(indices, shape))) == value(position)).all()
    for index, size in zip(indices[1:], shape[1:], strict=True):
        assert ((value(index) >= 0) & (value(index) < value(size))).all()
