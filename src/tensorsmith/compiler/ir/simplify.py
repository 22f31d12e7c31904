"""The simplifier. Indices are brought to a normal form; data is only folded where that is exact."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache

from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import all_of, any_of, as_index, cast, conjuncts, logical_not
from tensorsmith.compiler.ir.dtype import BOOL, INDEX, INT64
from tensorsmith.compiler.ir.expr import (
    FALSE,
    TRUE,
    Binary,
    Broadcast,
    Cast,
    Checked,
    Compare,
    CompareOp,
    Const,
    Dim,
    Expr,
    Load,
    Ramp,
    Select,
    Var,
)
from tensorsmith.compiler.ir.polynomial import Polynomial, age
from tensorsmith.compiler.ir.prover import Interval, Prover
from tensorsmith.compiler.ir.semantics import fold_constants
from tensorsmith.compiler.ir.traverse import map_children


class Simplifier:
    """Simplifies expressions at one place in a program, where certain facts hold."""

    def __init__(self, prover: Prover | None = None) -> None:
        self._prover = prover or Prover()
        self._values: dict[Var, Polynomial] = {}
        self._outer: tuple[Var, Simplifier] | None = None
        self._exprs: dict[Expr, Expr] = {}
        self._polynomials: dict[Expr, Polynomial] = {}
        self._divisions: dict[tuple[Expr, ...], tuple[Polynomial, Polynomial]] = {}
        # One pass after another comes to the same places, and finds the earlier ones' results.
        self._inner: dict[tuple[Expr, ...], Simplifier | None] = {}

    def binding(self, var: Var, value: Expr) -> Simplifier:
        """A simplifier that also puts the index `value` in place of `var`."""
        inner = Simplifier(self._prover)
        inner._values = {**self._values, var: self.polynomial(value)}
        inner._outer = var, self
        return inner

    def assuming(self, *conditions: Expr) -> Simplifier:
        """A simplifier for the places where `conditions` hold as well."""
        if conditions not in self._inner:
            self._inner[conditions] = self._with_news(conditions)
        return self._inner[conditions] or self

    def _with_news(self, conditions: Iterable[Expr]) -> Simplifier | None:
        facts: list[Polynomial] = []
        for condition in conditions:
            for part in conjuncts(condition):
                if isinstance(part, Compare) and part.left.dtype is INDEX:
                    facts += self._facts(part)
        news = [fact for fact in facts if self._prover.interval(fact)[0] < 0]
        if not news:
            return None
        inner = Simplifier(Prover(self._prover, news))
        inner._values = self._values
        return inner

    def _gap(self, comparison: Compare) -> Polynomial:
        return self.polynomial(comparison.right) - self.polynomial(comparison.left)

    def _facts(self, comparison: Compare) -> list[Polynomial]:
        gap = self._gap(comparison)
        if comparison.op == "!=":
            return [side - 1 for side in (gap, -gap) if self._prover.interval(side)[0] == 0]
        return {"<": [gap - 1], "<=": [gap], "==": [gap, -gap]}[comparison.op]

    def proves(self, condition: Expr | bool) -> bool:
        if isinstance(condition, Compare) and condition.left.dtype is INDEX:
            return self._holds(condition.op, self._gap(condition))
        return condition if isinstance(condition, bool) else self(condition) is TRUE

    def interval(self, index: Dim) -> Interval:
        return self._prover.interval(self.polynomial(as_index(index)))

    def size(self, size: Dim) -> Dim:
        """`size` in normal form: an int if it is constant."""
        if type(size) is int:
            return size
        result = self(as_index(size))
        return int(result.value) if isinstance(result, Const) else result

    def __call__(self, expr: Expr) -> Expr:
        result = self._exprs.get(expr)
        if result is None:
            if self._outer and self._outer[0] not in expr.variables:
                return self._outer[1](expr)
            result = self.polynomial(expr).to_expr() if expr.dtype is INDEX else self._fold(expr)
            self._exprs[expr] = result
        return result

    def _fold(self, expr: Expr) -> Expr:
        match expr:
            case Load() | Ramp() | Broadcast():
                return map_children(expr, self)
            case Compare() if expr.left.dtype is INDEX:
                return self._compare(expr.op, self._gap(expr))
            case Select(condition, then, otherwise) if condition.dtype is BOOL:
                test = self(condition)
                if isinstance(test, Const):
                    return self(then if test.value else otherwise)
                then, otherwise = self(then), self(otherwise)
                return then if then is otherwise else Select(test, then, otherwise)
        match expr := map_children(expr, self):
            case Binary() if expr.dtype.lanes > 1:
                return expr
            case Checked(value, Const(True)):
                return value
            case Binary("&", left, right) if expr.dtype is BOOL and not right.reads_memory:
                return all_of(left, right)
            case Binary("|", left, right) if expr.dtype is BOOL and not right.reads_memory:
                return any_of(left, right)
            case Binary("*", Const(1), x) | Binary("*" | "/", x, Const(1)):
                return x
            case Binary("+", Const(0), x) | Binary("+" | "-", x, Const(0)) if x.dtype.is_integer:
                return x
            case Cast(dtype, Cast(middle, x)) if x.dtype is INDEX and middle is INT64:
                return cast(dtype, x)
        return fold_constants(expr)

    def _holds(self, op: CompareOp, gap: Polynomial) -> bool:
        """Whether `0 op gap` can be proved."""
        holds = self._prover.non_negative
        if op == "==":
            return holds(gap) and holds(-gap)
        if op == "!=":
            return holds(gap - 1) or holds(-gap - 1)
        return holds((gap - 1 if op == "<" else gap).tightened())

    def _compare(self, op: CompareOp, gap: Polynomial) -> Expr:
        """`0 op gap`, decided if possible."""
        if op in ("==", "!="):
            for relation in ("!=", "=="):
                if self._holds(relation, gap):
                    return TRUE if op == relation else FALSE
        else:
            gap, op = (gap - 1 if op == "<" else gap).tightened(), "<="
            if self._prover.non_negative(gap):
                return TRUE
            if self._prover.non_negative(-gap - 1):
                return FALSE
        right = gap.where(lambda monomial, coefficient: bool(monomial) and coefficient > 0)
        if not right.terms:
            right = Polynomial.number(gap.offset)
        return Compare(op, (right - gap).to_expr(), right.to_expr())

    def polynomial(self, index: Expr) -> Polynomial:
        """The normal form of `index`."""
        result = self._polynomials.get(index)
        if result is None:
            if self._outer and self._outer[0] not in index.variables:
                return self._outer[1].polynomial(index)
            result = self._polynomials[index] = self._normalise(index)
        return result

    def _normalise(self, index: Expr) -> Polynomial:
        match index:
            case Binary():
                op, a, b = index.op, self.polynomial(index.left), self.polynomial(index.right)
                if op in ("+", "-"):
                    total = a.plus(b, 1 if op == "+" else -1)
                    return self._recombine(total) if b.constant is None else total
                if op == "*":
                    return a * b
                if op in ("//", "mod"):
                    if index.children not in self._divisions:
                        self._divisions[index.children] = self._divide(a, b)
                    return self._divisions[index.children][op == "mod"]
                if op in ("min", "max"):
                    return self._extreme(a, b, largest=op == "max")
            case Const():
                return Polynomial.of(index)
            case Var() if index in self._values:
                return self._values[index]
            case Var():
                low, high = self._prover.atom_interval(index)
                return Polynomial.number(int(low)) if low == high else Polynomial.atom(index)
        return Polynomial.of(self._fold(index))

    def _extreme(self, a: Polynomial, b: Polynomial, *, largest: bool) -> Polynomial:
        # Of equals, the first is kept.
        for big, small in ((a, b), (b, a)) if largest else ((b, a), (a, b)):
            if self._prover.non_negative(big - small):
                return big if largest else small
        # Terms that both sides have move out, so that they can cancel against others.
        shared = a.where(lambda m, coefficient: bool(m) and b.terms.get(m) == coefficient)
        sides = sorted(((a - shared).to_expr(), (b - shared).to_expr()), key=age, reverse=True)
        return shared + Polynomial.atom(Binary("max" if largest else "min", *sides))

    def _within(self, a: Polynomial, stop: Polynomial) -> bool:
        return self._prover.non_negative(a) and self._prover.non_negative(stop - a - 1)

    def _divide(self, a: Polynomial, d: Polynomial) -> tuple[Polynomial, Polynomial]:
        """The floored quotient and remainder."""
        divisor = d.constant
        if divisor == 0 or self._prover.interval(d)[0] < 0:
            if divisor and a.constant is not None:
                return Polynomial.number(a.offset // divisor), Polynomial.number(a.offset % divisor)
            return self._opaque_division(a, d)
        quotient, rest = a.divide(d)
        if divisor is not None:
            low, high = self._prover.interval(rest)
            if math.isfinite(low) and math.isfinite(high) and low // divisor == high // divisor:
                carry = int(low // divisor)
                return quotient + carry, rest - carry * divisor
            carry = rest.offset // divisor
            quotient, rest = quotient + carry, rest - carry * divisor
        if not rest.terms or self._within(rest, d):
            return quotient, rest
        more, rest = self._divide_unevenly(rest, d) if divisor else self._opaque_division(rest, d)
        return quotient + more, rest

    def _divide_unevenly(self, a: Polynomial, d: Polynomial) -> tuple[Polynomial, Polynomial]:
        divisor = d.offset
        # With 0 <= low < g, (g * high + low) // (g * e) is high // e.
        factors = {math.gcd(c, divisor) for monomial, c in a.terms.items() if monomial} - {1}
        for factor in sorted(factors, reverse=True):
            unit = Polynomial.number(factor)
            high, low = (a - a.offset % factor).divide(unit)
            low += a.offset % factor
            if self._within(low, unit):
                quotient, rest = self._divide(high, Polynomial.number(divisor // factor))
                return quotient, rest * factor + low
        quotient, rest = self._opaque_division(a, d)
        match (a - a.offset).as_atom:
            case Binary("//", x, Const(int(inner))) if inner > 0:
                whole = self.polynomial(x) + a.offset * inner
                quotient = self._divide(whole, d * inner)[0]
            case Binary("mod", x, Const(int(inner))) if inner > 0 and inner % divisor == 0:
                rest = self._divide(self.polynomial(x) + a.offset, d)[1]
        return quotient, rest

    def _opaque_division(self, a: Polynomial, d: Polynomial) -> tuple[Polynomial, Polynomial]:
        left, right = a.to_expr(), d.to_expr()
        quotient, rest = Binary("//", left, right), Binary("mod", left, right)
        return Polynomial.atom(quotient), Polynomial.atom(rest)

    def _recombine(self, total: Polynomial) -> Polynomial:
        """Turn `a // d * d + a % d` back into `a`, which undoes a fuse followed by a flatten."""
        atoms = total.atoms if len(total.terms) > 1 else []
        for atom in atoms:
            if isinstance(atom, Binary) and atom.op == "mod":
                a, d = self.polynomial(atom.left), self.polynomial(atom.right)
                quotient = self.polynomial(Binary("//", atom.left, atom.right))
                if not set(quotient.atoms).isdisjoint(atoms):
                    slope, rest = total.linear_in(atom)
                    merged = slope * (a - quotient * d) + rest
                    if not set(quotient.atoms) <= set(merged.atoms):
                        return self._recombine(merged)
        return total

    def branches(self, condition: Expr) -> tuple[Simplifier, Simplifier]:
        """The simplifiers for where `condition` holds and where it does not."""
        return self.assuming(condition), self.assuming(logical_not(condition))


def given_tensors(things: Iterable[Buffer | Var]) -> Simplifier:
    """A simplifier that knows that the tensors among `things` have no negative size."""
    shapes = (thing.shape for thing in things if isinstance(thing, Buffer))
    sizes = (size for shape in shapes for size in shape if isinstance(size, Expr))
    return Simplifier().assuming(*(size >= 0 for size in sizes))


# A model asks the same few questions about its sizes at every layer.
@lru_cache(maxsize=8192)
def simplify(expr: Expr) -> Expr:
    return Simplifier()(expr)
