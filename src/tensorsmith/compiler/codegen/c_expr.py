"""Prints expressions as C. Shared subexpressions and run-time checks become statements."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorsmith.common.errors import InternalError
from tensorsmith.compiler.codegen.c_support import Support, quote
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.dtype import INDEX, UINT8, DType
from tensorsmith.compiler.ir.expr import (
    ONE,
    Binary,
    Broadcast,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    Load,
    Pack,
    Ramp,
    Select,
    Var,
)
from tensorsmith.compiler.ir.intrinsics import ARGUMENT_SIZE, FRESH_SEED, THREADS
from tensorsmith.compiler.ir.names import Names

_KEYWORDS = """alignas alignof asm auto begin bool break case char closure const constexpr context
continue default do double else end enum extern false float for frame goto if inline int linux long
nullptr register restrict return short signed sizeof static struct switch true typedef typeof union
unix unsigned void volatile while NULL""".split()  # noqa: SIM905
# Our own names, vector types, and the shapes of standard types and macros.
_CLAIMED = re.compile(r"ts_|TS|kernel_|[fiu]\d+x\d+u?$|.*_t$|[A-Z0-9]+_[A-Z0-9_]*[A-Z]$")

ADDITIVE, MULTIPLICATIVE, UNARY = 2, 3, 4


class CNames(Names):
    def __init__(self) -> None:
        super().__init__(_KEYWORDS)

    def spell(self, wish: str) -> str:
        stem = super().spell(wish)
        return f"v_{stem}_v" if _CLAIMED.match(stem) else stem


class Lines:
    """Indented lines of C. `offsets` are the names that are in scope for parts of addresses."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.offsets: dict[Expr, str] = {}
        self._indent = ""

    def add(self, *lines: str) -> None:
        for line in lines:
            self.lines.append(self._indent + line)

    @contextmanager
    def braces(self, opening: str = "") -> Iterator[None]:
        self.add(f"{opening} {{".lstrip())
        outside = self._indent, self.offsets
        self._indent, self.offsets = self._indent + "  ", dict(self.offsets)
        yield
        self._indent, self.offsets = outside
        self.add("}")

    def __str__(self) -> str:
        return "\n".join(self.lines)


@dataclass
class ExprPrinter:
    """Prints the expressions of one statement, adding to `out` what must run before it."""

    _support: Support
    _names: Names
    _out: Lines
    _roots: Sequence[Expr]
    # Unrolled statements mostly differ in a constant. The rest is printed and compiled once.
    _names_offsets = True

    def __post_init__(self) -> None:
        self._shared = _used_twice(self._roots, self._out.offsets)
        self._temporaries = dict(self._out.offsets)

    def __call__(self, expr: Expr, context: int = 0) -> str:
        if expr in self._temporaries:
            return self._temporaries[expr]
        text, precedence = self._render(expr)
        if expr in self._shared and _worth_naming(expr):
            self._temporaries[expr] = self.temporary(expr, text)
            return self._temporaries[expr]
        return f"({text})" if precedence < context else text

    def temporary(self, like: Expr, text: str) -> str:
        name = self._names.fresh("t")
        self._out.add(f"const {self._support.type(like.dtype)} {name} = {text};")
        return name

    def name(self, thing: Var | Buffer) -> str:
        return self._names.of(thing, thing.name)

    def element(self, buffer: Buffer, index: Expr) -> str:
        """The lvalue of a scalar or of a contiguous vector."""
        if not isinstance(index, Ramp):
            return f"{self.name(buffer)}[{self.offset(index)}]"
        vector = self._support.memory_type(buffer.dtype.with_lanes(index.lanes))
        return f"*({vector}*)&{self.element(buffer, index.base)}"

    def offset(self, index: Expr, context: int = 0) -> str:
        """`index`, of which all but a constant term gets a name for the rest of the block."""
        if isinstance(index, Binary) and self._names_offsets and not index.reads_memory:
            base = index.left if index.op in "+-" and isinstance(index.right, Const) else index
            if base.children and base not in self._temporaries:
                text, name = self._render(base)[0], self._names.fresh("at")
                self._out.add(f"const int64_t {name} = {text};")
                self._temporaries[base] = self._out.offsets[base] = name
        return self(index, context)

    def store(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        text = self(value)
        if isinstance(index, Ramp) and index.stride is not ONE:
            lanes, base = self.temporary(value, text), self(index.base, ADDITIVE)
            stride, sign = self._wide(index.stride), "-" if value.dtype.kind == "bool" else ""
            for at in range(index.lanes):
                self._out.add(
                    f"{self.name(buffer)}[{base} + {at} * {stride}] = {sign}{lanes}[{at}];"
                )
            return
        if isinstance(index, Ramp) and value.dtype.kind == "bool":
            text = f"{self._support.cast(value.dtype, UINT8.with_lanes(index.lanes))}({text})"
        self._out.add(f"{self.element(buffer, index)} = {text};")

    def check(self, condition: Expr, failure: str, message: str, details: Sequence[Expr]) -> None:
        test = self(condition, UNARY)
        values = f"(const int64_t[]){{{', '.join(map(self, details))}}}" if details else "0"
        fail = f"ts_fail(context, {quote(failure)}, {quote(message)}, {values})"
        self._out.add(f"if (TS_UNLIKELY(!{test})) return {fail};")

    def converted(self, text: str, source: DType, dtype: DType) -> str:
        """The C expression `text`, of type `source`, cast to `dtype`."""
        placeholder = Var("value", source)
        self._temporaries[placeholder] = text
        return self(Cast(dtype, placeholder))

    def _wide(self, index: Expr) -> str:
        """`index` as an operand that makes C compute in 64 bits. A literal would be an `int`."""
        text = self(index, UNARY)
        return f"(int64_t){text}" if isinstance(index, Const) else text

    def _expanded(self, body: Expr) -> list[str]:
        out = Lines()
        result = ExprPrinter(self._support, CNames(), out, [body])(body)
        out.add(f"return {result};")
        return out.lines

    def _apply(self, function: str, operands: Sequence[Expr]) -> tuple[str, int]:
        return f"{function}({', '.join(map(self, operands))})", UNARY

    def _render(self, expr: Expr) -> tuple[str, int]:
        support, dtype = self._support, expr.dtype
        match expr:
            case Const():
                text = support.literal(expr.value, dtype)
                return text, 0 if text.startswith("-") else UNARY
            case Binary() if not dtype.is_half:
                return self._binary(expr)
            case Load():
                text = self.element(expr.buffer, *expr.indices)
                if dtype.kind == "bool":
                    text = f"{support.cast(UINT8.with_lanes(dtype.lanes), dtype)}({text})"
                return text, UNARY
            case Var():
                return self.name(expr), UNARY
            case Broadcast():
                return self._apply(support.broadcast(dtype), expr.children)
            case _ if (expansion := support.expand(expr)) is not None:
                function = support.expansion(expr, lambda: self._expanded(expansion))
                return self._apply(function, expr.children)
            case Compare(op, left, right):
                sign = "-" if left.dtype.kind == "bool" and dtype.lanes > 1 else ""
                level = UNARY if sign else ADDITIVE
                text = f"{sign}{self(left, level)} {op} {sign}{self(right, level)}"
                return (text, 1) if dtype.lanes == 1 else (support.mask(text, left.dtype), UNARY)
            case Select(condition) if condition.dtype.lanes > 1:
                return self._apply(support.blend(dtype), expr.children)
            case Select():
                return self._select(expr)
            case Cast(_, value):
                return self._apply(support.cast(value.dtype, dtype), [value])
            case Call(_, function, (parameter, axis)) if function == ARGUMENT_SIZE:
                return f"frame->arguments[{self(parameter)}].shape[{self(axis)}]", UNARY
            case Call(_, function) if function == FRESH_SEED:
                return "ts_fresh_seed()", UNARY
            case Call(_, function) if function == THREADS:
                return "ts_threads(context)", UNARY
            case Call(_, function, arguments):
                return self._apply(
                    support.call(function, dtype, [a.dtype for a in arguments]), arguments
                )
            case Checked(value, condition, failure, message, details):
                self.check(condition, failure, message, details)
                return self(value, UNARY), UNARY
            case Ramp(base, stride, lanes):
                steps = support.vector(dtype, [str(at) for at in range(lanes)])
                first, step = (
                    self._apply(support.broadcast(dtype), [x])[0] for x in (base, stride)
                )
                return f"{first} + {step} * {steps}", ADDITIVE
            case Pack(elements):
                return support.vector(dtype, list(map(self, elements))), UNARY
        raise InternalError(f"cannot print `{expr}` as C")

    def _binary(self, expr: Binary) -> tuple[str, int]:
        op, left, right, dtype = expr.op, expr.left, expr.right, expr.dtype
        if op in ("&", "|", "^"):
            return f"{self(left, UNARY)} {op} {self(right, UNARY)}", 0
        number = _constant(right)
        native = (
            op in ("+", "-", "*", "/") if dtype.is_float else dtype.element is INDEX and op in "+-*"
        )
        if native or (dtype is INDEX and op in ("/", "%") and number is not None and number > 0):
            level = ADDITIVE if op in "+-" else MULTIPLICATIVE
            literals = dtype is INDEX and number is not None and isinstance(left, Const)
            first = self._wide(left) if literals else self(left, level)
            return f"{first} {op} {self(right, level + 1)}", level
        if op in ("min", "max") and number is None and _constant(left) is not None:
            left, right, number = right, left, _constant(left)
        known = op in ("min", "max") and number is not None and not math.isnan(number)
        return self._apply(self._support.binary(op, dtype, right_is_number=known), [left, right])

    def _select(self, select: Select) -> tuple[str, int]:
        test, sides = self(select.condition, 1), []
        outside = outer, temporaries, _ = self._out, self._temporaries, self._names_offsets
        for side in (select.then, select.otherwise):
            self._out, self._temporaries, self._names_offsets = Lines(), dict(temporaries), False
            sides.append((self(side, 1), self._out.lines))
        self._out, self._temporaries, self._names_offsets = outside
        if not any(before for _, before in sides):
            then, otherwise = (text for text, _ in sides)
            if select.dtype.lanes > 1:
                # To gcc, a vector that was just loaded has another type: the unaligned one.
                vector = self._support.type(select.dtype)
                then, otherwise = f"({vector})({then})", f"({vector})({otherwise})"
            text = f"{test} ? {then} : {otherwise}"
            # C would type a choice between two small literals as an int.
            return (f"(int64_t)({text})", UNARY) if select.dtype is INDEX else (text, 0)
        result = self._names.fresh("t")
        outer.add(f"{self._support.type(select.dtype)} {result};")
        for opening, (text, before) in zip((f"if ({test})", "else"), sides, strict=True):
            with outer.braces(opening):
                outer.add(*before, f"{result} = {text};")
        return result, UNARY


def _used_twice(roots: Sequence[Expr], named: Container[Expr]) -> set[Expr]:
    seen, twice, pending = set(), set(), list(roots)
    for expr in pending:
        if expr in seen:
            twice.add(expr)
        elif expr not in named:
            seen.add(expr)
            pending += expr.children
    return twice


def _constant(expr: Expr) -> float | None:
    scalar = expr.value if isinstance(expr, Broadcast) else expr
    return scalar.value if isinstance(scalar, Const) else None


def _worth_naming(expr: Expr) -> bool:
    """Plain index arithmetic reads better in place, and the C compiler shares it anyway."""
    if isinstance(expr, Ramp) or _constant(expr) is not None or isinstance(expr, Var):
        return False
    return not (isinstance(expr, Binary) and expr.dtype is INDEX and expr.op in ("+", "-", "*"))
