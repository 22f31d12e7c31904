"""Polynomials, against the arithmetic of their values."""

from random_indices import RANGES, random_index, seeded, value

from tensorsmith.compiler.ir.polynomial import Polynomial


def at_points(polynomial):
    return value(polynomial.to_expr())


@seeded(100)
def test_arithmetic(random):
    x, y, number = random_index(random, 2), random_index(random, 2), random.randint(-3, 3)
    a, b = Polynomial.of(x), Polynomial.of(y)
    assert (at_points(a + b + number) == value(x) + value(y) + number).all()
    assert (at_points(-a - b - number) == -value(x) - value(y) - number).all()
    assert (at_points(a * b * number) == value(x) * value(y) * number).all()
    assert ((at_points(a.tightened()) >= 0) == (value(x) >= 0)).all()


@seeded(100)
def test_equal_polynomials_are_one_expression(random):
    a, b, c = (Polynomial.of(random_index(random, 2)) for _ in range(3))
    assert ((a + b) * c).to_expr() is (c * b + a * c).to_expr()
    assert (a + b - a).to_expr() is b.to_expr()
    assert Polynomial.of((a * b).to_expr()).terms == (a * b).terms


@seeded(100)
def test_division_loses_nothing(random):
    a, b, c = (Polynomial.of(random_index(random, 1)) for _ in range(3))
    whole, variable = a * b + c, random.choice(list(RANGES))
    quotient, rest = whole.divide(b)
    assert (at_points(quotient) * at_points(b) + at_points(rest) == at_points(whole)).all()
    slope, rest = whole.linear_in(variable)
    assert (at_points(slope) * value(variable) + at_points(rest) == at_points(whole)).all()
    assert variable not in set(rest.atoms)
