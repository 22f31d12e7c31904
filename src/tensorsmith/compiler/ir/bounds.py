"""Symbolic bounds: the span that an index covers while some of its variables run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass

from tensorsmith.compiler.ir.build import as_index, maximum, minimum
from tensorsmith.compiler.ir.expr import ZERO, Binary, Checked, Dim, Expr, Select, Var
from tensorsmith.compiler.ir.polynomial import Polynomial
from tensorsmith.compiler.ir.simplify import Simplifier


@dataclass(frozen=True, eq=False)
class Span:
    """The integers from `first` to `last`, both included."""

    first: Expr
    last: Expr

    @staticmethod
    def of_size(size: Dim) -> Span:
        return Span(ZERO, as_index(size - 1))

    @property
    def extent(self) -> Expr:
        return maximum(self.last - self.first + 1, 0)

    def hull(self, other: Span) -> Span:
        return Span(minimum(self.first, other.first), maximum(self.last, other.last))

    def within(self, other: Span) -> Span:
        return Span(maximum(self.first, other.first), minimum(self.last, other.last))

    def simplified(self, simplify: Simplifier) -> Span:
        return Span(simplify(self.first), simplify(self.last))


def span_of(index: Expr, running: Set[Var], simplify: Simplifier) -> Span | None:
    """A span, free of `running` and of loads, that holds `index` for all values of `running`."""
    span = _Spans(running, simplify).of(index)
    return span and span.simplified(simplify)


def is_affine(index: Expr, running: Set[Var], simplify: Simplifier) -> bool:
    """Whether `index` is a sum of multiples of `running`, so that it reaches both its bounds."""
    for monomial in simplify.polynomial(index).terms:
        varying = [atom for atom in monomial if not atom.variables.isdisjoint(running)]
        if len(varying) > 1 or not all(isinstance(atom, Var) for atom in varying):
            return False
    return not index.reads_memory


class _Spans:
    def __init__(self, running: Set[Var], simplify: Simplifier) -> None:
        self._running = running
        self._simplify = simplify

    def _varies(self, expr: Expr) -> bool:
        return expr.reads_memory or not expr.variables.isdisjoint(self._running)

    def of(self, index: Expr) -> Span | None:
        if not self._varies(index):
            return Span(index, index)
        first = last = as_index(0)
        for varying, scale in self._terms(index):
            if (span := self._of_term(varying, scale)) is None:
                return self._constant(index)
            first, last = first + span.first, last + span.last
        return Span(first, last)

    def _terms(self, index: Expr) -> Iterator[tuple[tuple[Expr, ...], Polynomial]]:
        """What varies in each term, and the rest. `i * n - i` is one, if `n - 1` has a sign."""
        scales: dict[tuple[Expr, ...], dict[tuple[Expr, ...], int]] = {}
        for monomial, coefficient in self._simplify.polynomial(index).terms.items():
            fixed = tuple(atom for atom in monomial if not self._varies(atom))
            scales.setdefault(tuple(filter(self._varies, monomial)), {})[fixed] = coefficient
        for varying, terms in scales.items():
            whole = Polynomial(terms)
            if varying and len(terms) > 1 and self._has_sign(whole.to_expr()):
                yield varying, whole
            else:
                yield from ((varying, Polynomial({fixed: n})) for fixed, n in terms.items())

    def _has_sign(self, factor: Expr) -> bool:
        return self._simplify.proves(factor >= 0) or self._simplify.proves(factor <= 0)

    def _of_term(self, varying: tuple[Expr, ...], scale: Polynomial) -> Span | None:
        factor = scale.to_expr()
        if not varying:
            return Span(factor, factor)
        span = self._of_atom(varying[0]) if len(varying) == 1 else None
        if span and self._simplify.proves(factor >= 0):
            return Span(factor * span.first, factor * span.last)
        if span and self._simplify.proves(factor <= 0):
            return Span(factor * span.last, factor * span.first)
        return self._constant((Polynomial({varying: 1}) * scale).to_expr())

    def _of_atom(self, atom: Expr) -> Span | None:
        match atom:
            case Var(start=Expr() as start, stop=Expr() as stop):
                if (low := self.of(start)) and (high := self.of(stop - 1)):
                    return Span(low.first, high.last)
            case Binary("//" | "mod" as op, a, d) if not self._varies(d):
                if self._simplify.proves(d > 0):
                    return self._of_division(op, self.of(a), d)
            case Binary("min" | "max" as op, left, right):
                if (x := self.of(left)) and (y := self.of(right)):
                    return Span(Binary(op, x.first, y.first), Binary(op, x.last, y.last))
            case Select(_, then, otherwise):
                if (x := self.of(then)) and (y := self.of(otherwise)):
                    return x.hull(y)
            case Checked(value):
                return self.of(value)
        return self._constant(atom)

    def _of_division(self, op: str, dividend: Span | None, d: Expr) -> Span | None:
        if op == "//":
            return dividend and Span(dividend.first // d, dividend.last // d)
        if dividend and self._simplify.proves(dividend.first // d == dividend.last // d):
            return Span(dividend.first % d, dividend.last % d)
        return Span.of_size(d)

    def _constant(self, index: Expr) -> Span | None:
        low, high = self._simplify.interval(index)
        if math.isfinite(low) and math.isfinite(high) and max(-low, high) < 2**62:
            return Span(as_index(int(low)), as_index(int(high)))
        return None
