"""Integer polynomials, the normal form of sizes and indices.

An atom is any index expression that is not a sum or a product: a variable, a quotient, a
remainder, a minimum or maximum, or a value that comes from data.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from itertools import chain
from typing import Any, TypeAlias

from tensorsmith.compiler.ir.expr import Binary, Const, Expr, Load, Var, index_constant

Monomial: TypeAlias = tuple[Expr, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


def age(expr: Expr) -> tuple[Any, ...]:
    """A total order that is the same in every run: by newest variable, then by height.

    Loop variables are made from the outside in, so sorted sums have their invariant part first.
    """
    key: tuple[Any, ...] | None = expr.known_age
    if key is None:
        below = tuple(map(age, expr.children))
        match expr:
            case Var():
                key = (expr.serial, 0, "", ())
            case Const(value):
                key = (0, 0, repr(value), ())
            case _:
                label = expr.buffer.name if isinstance(expr, Load) else getattr(expr, "op", "")
                newest = max((child[0] for child in below), default=0)
                key = (newest, 1 + max((child[1] for child in below), default=0), label, below)
        expr.known_age = key
    return key


class Polynomial:
    """A sum of terms, each a non-zero coefficient times a sorted product of atoms. Immutable."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @staticmethod
    def number(value: int) -> Polynomial:
        return Polynomial({(): value} if value else {})

    @staticmethod
    def atom(expr: Expr) -> Polynomial:
        return Polynomial({(expr,): 1})

    @staticmethod
    def of(expr: Expr) -> Polynomial:
        """Multiply out the sums and products of `expr`, leaving its atoms as they are."""
        known: Polynomial | None = expr.known_polynomial
        if known is None:
            if isinstance(expr, Const):
                known = Polynomial.number(int(expr.value))
            elif isinstance(expr, Binary) and expr.op in "+-*":
                a, b = Polynomial.of(expr.left), Polynomial.of(expr.right)
                known = a * b if expr.op == "*" else a + b if expr.op == "+" else a - b
            else:
                return Polynomial({(expr,): 1})
            expr.known_polynomial = known
        return known

    @property
    def offset(self) -> int:
        """The constant term."""
        return self.terms.get((), 0)

    @property
    def constant(self) -> int | None:
        """The value, if there are no atoms."""
        return self.terms.get((), 0) if len(self.terms) == (() in self.terms) else None

    @property
    def atoms(self) -> list[Expr]:
        return list(dict.fromkeys(chain.from_iterable(self.terms)))

    @property
    def as_atom(self) -> Expr | None:
        """The atom, if this is nothing more."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def plus(self, other: Polynomial | int, scale: int = 1) -> Polynomial:
        """`self + other * scale`."""
        terms = self.terms.copy()
        for monomial, coefficient in (
            [((), other)] if isinstance(other, int) else other.terms.items()
        ):
            if total := terms.get(monomial, 0) + coefficient * scale:
                terms[monomial] = total
            else:
                terms.pop(monomial, None)
        return Polynomial(terms)

    __add__ = plus

    def __neg__(self) -> Polynomial:
        return self * -1

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self.plus(other, -1)

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        scale = other if isinstance(other, int) else other.constant
        if scale is not None:
            return Polynomial({m: c * scale for m, c in self.terms.items()} if scale else {})
        assert isinstance(other, Polynomial)
        terms: dict[Monomial, int] = {}
        for m, c in self.terms.items():
            for n, d in other.terms.items():
                monomial = tuple(sorted(m + n, key=age)) if m and n else m or n
                terms[monomial] = terms.get(monomial, 0) + c * d
        return Polynomial({m: c for m, c in terms.items() if c})

    def __repr__(self) -> str:
        return repr(self.to_expr())

    def where(self, keep: Callable[[Monomial, int], bool]) -> Polynomial:
        return Polynomial({m: c for m, c in self.terms.items() if keep(m, c)})

    def divide(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """`(q, r)` with `self == q * divisor + r`, where `q` takes all that divides evenly."""
        if len(divisor.terms) != 1:
            return self._divide_by_sum(divisor)
        ((factors, scale),) = divisor.terms.items()
        quotient, remainder = {}, {}
        for monomial, coefficient in self.terms.items():
            if coefficient % scale == 0 and (rest := _without(monomial, factors)) is not None:
                quotient[rest] = coefficient // scale
            else:
                remainder[monomial] = coefficient
        return Polynomial(quotient), Polynomial(remainder)

    def _divide_by_sum(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """Long division by the term of highest degree, kept only if it leaves fewer terms."""
        quotient, remainder = Polynomial({}), self
        if divisor.terms:
            lead = max(divisor.terms, key=lambda m: (len(m), [age(atom) for atom in m[::-1]]))
            head = Polynomial({lead: divisor.terms[lead]})
            while (step := remainder.divide(head)[0]).terms:
                quotient, remainder = quotient + step, remainder - step * divisor
        if len(remainder.terms) < len(self.terms):
            return quotient, remainder
        return Polynomial({}), self

    def linear_in(self, atom: Expr) -> tuple[Polynomial, Polynomial]:
        """`(slope, rest)` with `self == slope * atom + rest`. Powers of `atom` stay in `slope`."""
        return self.divide(Polynomial.atom(atom))

    def tightened(self) -> Polynomial:
        """A polynomial with smaller coefficients that is non-negative exactly when this is."""
        common = math.gcd(*[c for m, c in self.terms.items() if m])
        if common <= 1:
            return self
        return Polynomial({m: c // common for m, c in self.terms.items() if c // common})

    def split(self) -> tuple[Terms, int]:
        """The terms that vary, as a key, and the constant one."""
        varying = self.terms.copy()
        offset = varying.pop((), 0)
        return tuple(varying.items()), offset

    def to_expr(self) -> Expr:
        terms, offset = self.split()
        if not terms:
            return index_constant(offset)
        result, starts_negative = _sum(terms, None)
        if starts_negative and offset > 0:
            return _sum(terms, index_constant(offset))[0]
        if offset:
            return Binary("+" if offset > 0 else "-", result, index_constant(abs(offset)))
        return result


# Unrolling makes many indices that differ only in their constant term.
@lru_cache(maxsize=4096)
def _sum(terms: Terms, start: Expr | None) -> tuple[Expr, bool]:
    """`start` plus `terms` from the oldest on, and whether the first of them is negative."""
    ordered = sorted(terms, key=lambda term: [age(atom) for atom in term[0][::-1]])
    result: Any = start
    for monomial, coefficient in ordered:
        term = reduce(lambda a, b: Binary("*", a, b), monomial)
        scale = coefficient if result is None else abs(coefficient)
        if scale != 1:
            term = Binary("*", term, index_constant(scale))
        result = term if result is None else Binary("-" if coefficient < 0 else "+", result, term)
    return result, ordered[0][1] < 0


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    for factor in factors:
        for at, atom in enumerate(monomial):
            if atom is factor:
                monomial = monomial[:at] + monomial[at + 1 :]
                break
        else:
            return None
    return monomial
