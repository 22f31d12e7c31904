"""The C types and small functions that printed expressions use, each written on first use.

Vectors are GNU `vector_size` types, which clang and gcc both accept. A vector of booleans is a
mask of 32-bit lanes, each 0 or -1. In memory a boolean is a byte.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorsmith.errors import UnsupportedError
from tensorsmith.ir.dtype import BOOL, FLOAT32, INDEX, INT32, UINT8, DType, as_dtype
from tensorsmith.ir.intrinsics import INTRINSICS, REINTERPRET

_OPERATOR_NAMES = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "%": "rem",
    "//": "floordiv",
    "<<": "shl",
    ">>": "shr",
}


def quote(text: str) -> str:
    """A C string literal. Octal escapes have a fixed length, and `?` could start a trigraph."""
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in text.encode())
    return '"' + "".join(plain).replace("\\042", '\\"') + '"'


class Support:
    """Collects the definitions that one translation unit needs."""

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}

    def text(self) -> str:
        return "\n".join(self._definitions.values())

    def type(self, dtype: DType) -> str:
        """The type of a value."""
        if dtype.is_float and dtype.bits < 32:
            raise UnsupportedError(f"{dtype.element} cannot be compiled yet")
        if dtype.lanes == 1:
            names = {"float32": "float", "float64": "double", "bool": "bool"}
            return names.get(dtype, f"{dtype.stored}_t")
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
        if dtype is BOOL:
            return "true" if value else "false"
        if dtype.is_float:
            suffix = "f" if self.type(dtype) == "float" else ""
            if math.isfinite(value):
                return f"{dtype.numpy.type(value)!s}{suffix}"
            special = f'nan{suffix}("")' if math.isnan(value) else f"inf{suffix}()"
            return f"{'-' if value < 0 else ''}__builtin_{special}"
        if value == -(2**63):
            return "INT64_MIN"
        if dtype in (INDEX, INT32):
            return str(value)
        return f"({self.type(dtype)}){value}{'u' if dtype.kind == 'uint' else ''}"

    def _function(
        self, verb: str, result: DType, operands: Sequence[DType], body: Callable[[], str]
    ) -> str:
        """The name of a function of `a`, `b` and `c` that returns the expression `body()`."""
        name = f"ts_{verb}_{_suffix(operands[-1])}"
        if name not in self._definitions:
            parameters = ", ".join(
                f"{self.type(t)} {n}" for t, n in zip(operands, "abc", strict=False)
            )
            text = f"TS_INLINE {self.type(result)} {name}({parameters}) {{ return {body()}; }}"
            self._definitions[name] = text
        return name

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
        """With `right_is_number`, `b` is not NaN, and one instruction can propagate a NaN in `a`."""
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
            if dtype.lanes > 1:
                return self._by_lane(self.binary(op, dtype.element), dtype, 2)
            return (
                self._real_remainder(op, dtype) if dtype.is_float else self._integer_op(op, dtype)
            )

        return self._function(verb, dtype, [dtype, dtype], body)

    def _extreme(self, beats: str, dtype: DType, right_is_number: bool) -> str:
        if dtype.is_float and not right_is_number:
            test, winner, loser = f"(a {beats} b) | (a != a)", "a", "b"
        else:
            test, winner, loser = f"b {beats} a", "b", "a"
        if dtype.lanes == 1:
            return f"{test} ? {winner} : {loser}"
        return f"{self.blend(dtype)}({self.mask(test, dtype)}, {winner}, {loser})"

    def _real_remainder(self, op: str, dtype: DType) -> str:
        if op == "%":
            return f"{_libm('fmod', dtype)}(a, b)"
        rest = f"{self.binary('%', dtype)}(a, b)"
        zero = f"{_libm('copysign', dtype)}(0, b)"
        return f"(a = {rest}) == 0 ? {zero} : (a < 0) != (b < 0) ? a + b : a"

    def _integer_op(self, op: str, dtype: DType) -> str:
        """These never trap. A zero divisor has already failed a check if the result matters."""
        signed, unsigned = dtype.kind != "uint", self.type(_integer("uint", max(dtype.bits, 32), 1))
        if op == "<<":
            return f"({unsigned})b < {dtype.bits} ? ({unsigned})a << b : 0"
        if op == ">>":
            return f"({unsigned})b < {dtype.bits} ? a >> b : {'-(a < 0)' if signed else '0'}"
        if not signed:
            return f"b ? a {'/' if op in ('/', '//') else '%'} b : 0"
        if op in ("/", "%"):
            edge = f"({self.type(dtype)})(({unsigned})a * ({unsigned})b)" if op == "/" else "0"
            return f"b == 0 || b == -1 ? {edge} : a {op} b"
        quotient, rest = (f"{self.binary(truncating, dtype)}(a, b)" for truncating in "/%")
        inexact = f"({rest} != 0 && (a < 0) != (b < 0))"
        return f"{quotient} - {inexact}" if op == "//" else f"{rest} + ({inexact} ? b : 0)"

    def cast(self, source: DType, dtype: DType) -> str:
        def body() -> str:
            saturates = source.is_float and dtype.is_integer
            if dtype.lanes > 1 and saturates:
                return self._by_lane(self.cast(source.element, dtype.element), dtype, 1)
            if dtype.lanes > 1 and dtype.kind == "bool":
                return self.mask("a != 0", source)
            if dtype.lanes > 1:
                return self._convert("-a" if source.kind == "bool" else "a", dtype)
            plain = f"({self.type(dtype)})a"
            if not saturates:
                return plain
            low, high = (self.literal(limit, dtype.stored) for limit in dtype.limits)
            below, above = (self.literal(float(limit), source) for limit in dtype.limits)
            return f"a != a ? 0 : a <= {below} ? {low} : a >= {above} ? {high} : {plain}"

        return self._function(f"to_{_suffix(dtype)}", dtype, [source], body)

    def call(self, function: str, dtype: DType, operands: Sequence[DType]) -> str:
        def body() -> str:
            if function == REINTERPRET:
                return f"((union {{ {self.type(operands[0])} x; {self.type(dtype)} y; }}){{a}}).y"
            if function == "neg" and dtype.is_float:
                return "-a"
            if dtype.lanes > 1:
                scalar = self.call(function, dtype.element, [t.element for t in operands])
                return self._by_lane(scalar, dtype, len(operands))
            if function == "abs" and not dtype.is_float:
                return (
                    f"a < 0 ? {self.binary('-', dtype)}(0, a) : a" if dtype.kind != "bool" else "a"
                )
            name = "fabs" if function == "abs" else INTRINSICS[function].libm
            return f"{_libm(str(name), dtype)}({', '.join('abc'[: len(operands)])})"

        verb = f"as_{_suffix(dtype)}" if function == REINTERPRET else function
        return self._function(verb, dtype, operands, body)


def _suffix(dtype: DType) -> str:
    stored = dtype.stored
    element = "bool" if stored.kind == "bool" else f"{stored.kind[0]}{stored.bits}"
    return element if dtype.lanes == 1 else f"{element}x{dtype.lanes}"


def _integer(kind: str, bits: int, lanes: int) -> DType:
    return as_dtype(f"{kind}{bits}").with_lanes(lanes)


def _libm(name: str, dtype: DType) -> str:
    return f"__builtin_{name}{'f' if dtype is FLOAT32 else ''}"
