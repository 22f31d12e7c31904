"""The C types and small functions that printed expressions use, each written on first use.

Vectors are GNU `vector_size` types, which clang and gcc both accept. A vector of booleans is a
mask of 32-bit lanes, each 0 or -1. In memory a boolean is a byte. A 16-bit float is its bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from tensorsmith.compiler.ir.dtype import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT32,
    UINT8,
    DType,
    as_dtype,
)
from tensorsmith.compiler.ir.expansions import expand
from tensorsmith.compiler.ir.expr import Binary, Call, Cast, Compare, Expr
from tensorsmith.compiler.ir.intrinsics import ANY_LANE, CAST_IN_RANGE, INTRINSICS, REINTERPRET

_OPERATOR_NAMES = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "%": "rem",
    "//": "floordiv",
    "<<": "shl",
    ">>": "shr",
    "<": "lt",
    "<=": "le",
    "==": "eq",
    "!=": "ne",
}
# Clang has these for whole vectors. Other compilers are left to join the lanes themselves.
_ELEMENTWISE = ("abs", "sqrt", "floor", "ceil", "trunc", "round")
_CONVERTS_HALVES = "defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))"
_ESCAPES = {byte: f"\\{byte:03o}" for byte in (*range(32), *b"\\?", *range(127, 256))} | {34: '\\"'}

# A preprocessor condition, and the expression that a function returns where it holds.
Shortcut: TypeAlias = tuple[str, str]


def quote(text: str | bytes) -> str:
    """A C string literal. Octal escapes have a fixed length, and `?` could start a trigraph."""
    data = text.encode() if isinstance(text, str) else text
    return f'"{data.decode("latin-1").translate(_ESCAPES)}"'


class Support:
    """Collects the definitions that one translation unit needs."""

    _takes_shortcuts = True

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}

    def text(self) -> str:
        return "\n".join(self._definitions.values())

    def type(self, dtype: DType) -> str:
        """The type of a value."""
        if dtype.is_half:
            return self.type(_integer("uint", dtype.bits, dtype.lanes))
        if dtype.lanes == 1:
            names = {"float32": "float", "float64": "double", "bool": "bool"}
            return names.get(dtype, f"{dtype.stored.kind}{dtype.bits}_t")
        dtype = INT32.with_lanes(dtype.lanes) if dtype.kind == "bool" else dtype.stored
        name = _suffix(dtype)
        if name not in self._definitions:
            scalar = self.type(dtype.element)
            self._definitions[name] = (
                f"typedef {scalar} {name} __attribute__((vector_size({dtype.size})));\n"
                f"typedef {name} {name}u __attribute__((aligned({dtype.element.size}), may_alias));"
            )
        return name

    def memory_type(self, dtype: DType) -> str:
        """The type through which a value is loaded and stored. It needs only element alignment."""
        name = self.type(UINT8.with_lanes(dtype.lanes) if dtype.kind == "bool" else dtype)
        return name if dtype.lanes == 1 else f"{name}u"

    def literal(self, value: int | float, dtype: DType) -> str:
        if dtype in (INDEX, INT32) and value != -(2**63):
            return str(value)
        if dtype is BOOL:
            return "true" if value else "false"
        if dtype.is_half:
            return f"(uint16_t){int(np.array(value, dtype.numpy).view(np.uint16)):#06x}"
        if dtype.is_float:
            suffix = "f" if self.type(dtype) == "float" else ""
            if math.isfinite(value):
                return f"{dtype.numpy.type(value)!s}{suffix}"
            special = f'nan{suffix}("")' if math.isnan(value) else f"inf{suffix}()"
            return f"{'-' if value < 0 else ''}__builtin_{special}"
        if value == -(2**63):
            return "INT64_MIN"
        return f"({self.type(dtype)}){value}{'u' if dtype.kind == 'uint' else ''}"

    def _define(
        self,
        name: str,
        result: DType,
        operands: Sequence[DType],
        statements: Callable[[], Sequence[str]],
        shortcut: Shortcut | None,
    ) -> str:
        """`name`, after defining it as a function of `a`, `b` and `c`."""
        if name not in self._definitions:
            parameters = (f"{self.type(t)} {n}" for t, n in zip(operands, "abc", strict=False))
            head = f"TS_INLINE {self.type(result)} {name}({', '.join(parameters)})"
            lines = [f"  {line}" for line in statements()]
            if shortcut:
                lines = [
                    f"#if {shortcut[0]}",
                    f"  return {shortcut[1]};",
                    "#else",
                    *lines,
                    "#endif",
                ]
            body = "\n".join(["", *lines, ""]) if len(lines) > 1 else f" {lines[0].strip()} "
            self._definitions[name] = f"{head} {{{body}}}"
        return name

    def _function(
        self,
        verb: str,
        result: DType,
        operands: Sequence[DType],
        body: Callable[[], str],
        shortcut: Shortcut | None = None,
    ) -> str:
        """The name of a function that returns the expression `body()`."""
        name = f"ts_{verb}_{_suffix(operands[-1])}"
        shortcut = shortcut if self._takes_shortcuts else None
        return self._define(name, result, operands, lambda: [f"return {body()};"], shortcut)

    def expand(self, expr: Expr) -> Expr | None:
        """The operation at the root of `expr` in simpler ones, or None if it is primitive here."""
        return expand(expr)

    def expansion(self, operation: Expr, statements: Callable[[], Sequence[str]]) -> str:
        """The name of a function that does `operation` by `statements()`."""
        operands = [child.dtype for child in operation.children]
        name = f"ts_{_verb(operation)}_{_suffix(operands[-1])}"
        shortcut = self._half_conversion(operands[0], operation.dtype)
        return self._define(name, operation.dtype, operands, statements, shortcut)

    def _half_conversion(self, source: DType, dtype: DType) -> Shortcut | None:
        if {source.element, dtype.element} != {FLOAT16, FLOAT32}:
            return None
        half = "_Float16"
        if dtype.lanes > 1:
            half += f" __attribute__((vector_size({2 * dtype.lanes})))"
        convert = "__builtin_convertvector({}, {})" if dtype.lanes > 1 else "({1}){0}"
        if dtype.is_half:
            text = f"__builtin_bit_cast({self.type(dtype)}, {convert.format('a', half)})"
        else:
            text = convert.format(f"__builtin_bit_cast({half}, a)", self.type(dtype))
        return _CONVERTS_HALVES, text

    def vector(self, dtype: DType, elements: Sequence[str]) -> str:
        if dtype.kind == "bool":
            elements = [f"-(int32_t)({element})" for element in elements]
        return f"({self.type(dtype)}){{{', '.join(elements)}}}"

    def _by_lane(self, function: str, result: DType, operands: int) -> str:
        lanes = (", ".join(f"{x}[{at}]" for x in "abc"[:operands]) for at in range(result.lanes))
        return self.vector(result, [f"{function}({lane})" for lane in lanes])

    def broadcast(self, dtype: DType) -> str:
        verb = f"splat{dtype.lanes}"
        return self._function(
            verb, dtype, [dtype.element], lambda: self.vector(dtype, "a" * dtype.lanes)
        )

    def _convert(self, text: str, dtype: DType) -> str:
        return f"__builtin_convertvector({text}, {self.type(dtype)})"

    def mask(self, comparison: str, operand: DType) -> str:
        """The result of comparing two vectors of type `operand`, as our mask type."""
        same = operand.bits == 32 or operand.kind == "bool"
        return (
            f"({comparison})" if same else self._convert(comparison, BOOL.with_lanes(operand.lanes))
        )

    def blend(self, dtype: DType) -> str:
        """`b` in the lanes where `a` holds and `c` in the others."""

        def body() -> str:
            bits = _integer("int", 32 if dtype.kind == "bool" else dtype.bits, dtype.lanes)
            mask, raw = "a" if bits.bits == 32 else self._convert("a", bits), self.type(bits)
            return f"({self.type(dtype)})(({mask} & ({raw})b) | (~{mask} & ({raw})c))"

        return self._function("blend", dtype, [BOOL.with_lanes(dtype.lanes), dtype, dtype], body)

    def binary(self, op: str, dtype: DType, *, right_is_number: bool = False) -> str:
        """With `right_is_number`, `b` is not NaN, so one instruction propagates a NaN in `a`."""
        verb = _OPERATOR_NAMES.get(op, op) + (
            "_number" if right_is_number and dtype.is_float else ""
        )

        def body() -> str:
            if op in ("min", "max"):
                return self._extreme("<" if op == "min" else ">", dtype, right_is_number)
            if op in "+-*" and dtype.is_integer:
                # Unsigned arithmetic wraps, where signed overflow would be undefined.
                bits = dtype.bits if dtype.lanes > 1 else max(dtype.bits, 32)
                unsigned = self.type(_integer("uint", bits, dtype.lanes))
                return f"({self.type(dtype)})(({unsigned})a {op} ({unsigned})b)"
            if op in ("<<", ">>"):
                return self._shift(op, dtype)
            if dtype.lanes > 1:
                return self._by_lane(self.binary(op, dtype.element), dtype, 2)
            return (
                self._real_remainder(op, dtype) if dtype.is_float else self._integer_op(op, dtype)
            )

        shortcut = None
        if op in ("min", "max") and dtype.is_float:
            shortcut = "defined(__clang__) && defined(__aarch64__)", _builtin(f"{op}imum", "a, b")
        return self._function(verb, dtype, [dtype, dtype], body, shortcut)

    def _choose(self, test: str, dtype: DType, then: str, otherwise: str) -> str:
        if dtype.lanes == 1:
            return f"{test} ? {then} : {otherwise}"
        return f"{self.blend(dtype)}({self.mask(test, dtype)}, {then}, {otherwise})"

    def _extreme(self, beats: str, dtype: DType, right_is_number: bool) -> str:
        # This is what x86 has an instruction for. It gives `a` if either is NaN.
        plain = self._choose(f"b {beats} a", dtype, "b", "a")
        if right_is_number or not dtype.is_float:
            return plain
        if dtype.lanes == 1:
            return f"b != b ? b : {plain}"
        bits = self.type(_integer("int", dtype.bits, dtype.lanes))
        return f"({self.type(dtype)})(({bits}){plain} | ({bits})(b != b))"

    def _shift(self, op: str, dtype: DType) -> str:
        """As in NumPy, a count that is negative or too large shifts every bit out."""
        unsigned, last = self.type(_integer("uint", dtype.bits, dtype.lanes)), dtype.bits - 1
        zero = f"({self.type(dtype)}){'{0}' if dtype.lanes > 1 else 0}"
        if op == "<<":
            inside, beyond = (
                f"({self.type(dtype)})(({unsigned})a << (({unsigned})b & {last}))",
                zero,
            )
        else:
            inside, beyond = f"a >> (b & {last})", zero if dtype.kind == "uint" else f"a >> {last}"
        return self._choose(f"({unsigned})b <= {last}", dtype, inside, beyond)

    def _real_remainder(self, op: str, dtype: DType) -> str:
        if op == "%":
            return f"{self._libm('fmod', dtype)}(a, b)"
        rest = f"{self.binary('%', dtype)}(a, b)"
        zero = f"(b < 0 ? {self.literal(-0.0, dtype)} : {self.literal(0.0, dtype)})"
        return f"(a = {rest}) == 0 ? {zero} : (a < 0) != (b < 0) ? a + b : a"

    def _integer_op(self, op: str, dtype: DType) -> str:
        """These never trap. A zero divisor has already failed a check if the result matters."""
        signed, unsigned = dtype.kind != "uint", self.type(_integer("uint", max(dtype.bits, 32), 1))
        if not signed:
            return f"b ? a {'/' if op in ('/', '//') else '%'} b : 0"
        if op in ("/", "%"):
            edge = f"({self.type(dtype)})(({unsigned})a * ({unsigned})b)" if op == "/" else "0"
            return f"b == 0 || b == -1 ? {edge} : a {op} b"
        quotient, rest = (f"{self.binary(truncating, dtype)}(a, b)" for truncating in "/%")
        inexact = f"({rest} != 0 && (a < 0) != (b < 0))"
        return f"{quotient} - {inexact}" if op == "//" else f"{rest} + ({inexact} ? b : 0)"

    def cast(self, source: DType, dtype: DType) -> str:
        """A conversion as C does it. A float must be in the range of an integer type."""

        def body() -> str:
            if dtype.lanes == 1:
                return f"({self.type(dtype)})a"
            if dtype.kind == "bool":
                return self.mask("a != 0", source)
            return self._convert("-a" if source.kind == "bool" else "a", dtype)

        shortcut = None
        if source.element is FLOAT64 and dtype.element is FLOAT32:
            # Clang would merge this with a cast to float16, into a function that we do not link.
            apart = f'({{ _Pragma("clang fp contract(off)") {body()}; }})'
            shortcut = "defined(__clang__) && defined(__F16C__)", apart
        return self._function(f"convert_{_suffix(dtype)}", dtype, [source], body, shortcut)

    def call(self, function: str, dtype: DType, operands: Sequence[DType]) -> str:
        source = operands[0]
        if function == CAST_IN_RANGE:
            return self.cast(source, dtype)
        if function == REINTERPRET:
            verb = f"bits_{_suffix(dtype)}"
            return self._function(verb, dtype, operands, lambda: self._bits(source, dtype))
        if function == ANY_LANE:
            lanes = " | ".join(f"a[{at}]" for at in range(source.lanes))
            reduction = "defined(__clang__)", "__builtin_reduce_or(a)"
            return self._function(function, dtype, operands, lambda: lanes, reduction)
        return self._real_function(function, dtype, operands)

    def _bits(self, source: DType, dtype: DType) -> str:
        return f"((union {{ {self.type(source)} x; {self.type(dtype)} y; }}){{a}}).y"

    def _libm(self, name: str, dtype: DType) -> str:
        return f"__builtin_{name}{'f' if dtype is FLOAT32 else ''}"

    def _real_function(self, function: str, dtype: DType, operands: Sequence[DType]) -> str:
        def body() -> str:
            if function == "neg":
                return "-a"
            if dtype.lanes > 1:
                scalar = self._real_function(function, dtype.element, [t.element for t in operands])
                return self._by_lane(scalar, dtype, len(operands))
            name = "fabs" if function == "abs" else str(INTRINSICS[function].libm)
            return f"{self._libm(name, dtype)}({', '.join('abc'[: len(operands)])})"

        shortcut = None
        if function in _ELEMENTWISE and dtype.lanes > 1:
            name = INTRINSICS[function].libm or function
            shortcut = f"__has_builtin(__builtin_elementwise_{name})", _builtin(name, "a")
        return self._function(function, dtype, operands, body, shortcut)


def _verb(operation: Expr) -> str:
    match operation:
        case Binary(op) | Compare(op):
            return _OPERATOR_NAMES.get(op, op)
        case Call(_, function) if function != REINTERPRET:
            return function
    return f"{'to' if isinstance(operation, Cast) else 'as'}_{_suffix(operation.dtype)}"


@cache
def _suffix(dtype: DType) -> str:
    stored = dtype.stored
    element = "bool" if stored.kind == "bool" else f"{stored.kind[0]}{stored.bits}"
    return element if dtype.lanes == 1 else f"{element}x{dtype.lanes}"


def _builtin(name: str, arguments: str) -> str:
    return f"__builtin_elementwise_{name}({arguments})"


def _integer(kind: str, bits: int, lanes: int) -> DType:
    return as_dtype(f"{kind}{bits}").with_lanes(lanes)
