"""Element and vector types."""

from __future__ import annotations

import string
from functools import cache, cached_property
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentTypeError

_BITS = {
    "bool": 8,
    "index": 64,
    "bfloat16": 16,
    **{f"float{bits}": bits for bits in (16, 32, 64)},
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


class DType(str):
    """A type such as `float32` or `float32x8`. It is its own name, so NumPy accepts it.

    `index` is the type of sizes and loop variables. It is stored as an int64 but never overflows,
    which is what lets the simplifier treat it, and no other type, as a mathematical integer.
    """

    kind: str
    bits: int
    lanes: int
    is_float: bool
    is_half: bool  # float16 or bfloat16
    is_integer: bool
    is_alias = False  # See `byte_named`.
    _scalar_name: str

    @cached_property
    def element(self) -> DType:
        return self.with_lanes(1)

    @cached_property
    def stored(self) -> DType:
        """The type in which a tensor holds values of this one."""
        return INT64.with_lanes(self.lanes) if self.kind == "index" else self

    @cached_property
    def size(self) -> int:
        """Bytes in one value."""
        return self.bits // 8 * self.lanes

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return _bfloat16() if self.kind == "bfloat" else np.dtype(str(self.stored))

    @cached_property
    def limits(self) -> tuple[int | float, int | float]:
        """The values that no other lies below and above: infinities for a float."""
        if self.is_float:
            return -float("inf"), float("inf")
        if self.kind == "bool":
            return False, True
        if self.kind == "uint":
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def with_lanes(self, lanes: int) -> DType:
        return self if lanes == self.lanes else _intern(self._scalar_name, lanes)


@cache
def _intern(element: str, lanes: int) -> DType:
    result = DType(element if lanes == 1 else f"{element}x{lanes}")
    result.kind, result._scalar_name = element.rstrip(string.digits), element
    result.bits, result.lanes = _BITS[element], lanes
    result.is_float = result.kind in ("float", "bfloat")
    result.is_half = result.is_float and result.bits == 16
    result.is_integer = result.kind in ("int", "uint", "index")
    return result


def as_dtype(spec: Any) -> DType:
    """The scalar type for a name or a NumPy dtype. As in TVM, "float" and "int" have 32 bits."""
    if isinstance(spec, DType):
        return spec
    name = {"float": "float32", "int": "int32"}.get(spec, spec) if isinstance(spec, str) else None
    if name not in _BITS:
        try:
            name = _name_of(np.dtype(spec))
        except TypeError:
            name = None
    if name is None or name not in _BITS or spec is None:
        known = ", ".join(name for name in _BITS if name != "index")
        raise ArgumentTypeError(f"unsupported dtype {str(spec)!r}", hint=f"use one of {known}")
    if name == "bfloat16":
        _bfloat16()  # From now on NumPy accepts the name.
    return _intern(name, 1)


@cache
def byte_named(name: str) -> DType:
    """uint8 under another name, for a library's input or output that holds the bits of a type
    which no kernel computes in."""
    result = DType(name)
    for field in ("kind", "bits", "lanes", "is_float", "is_half", "is_integer", "numpy"):
        setattr(result, field, getattr(UINT8, field))
    result.is_alias, result._scalar_name = True, UINT8
    return result


def _bfloat16() -> np.dtype[Any]:
    """The import takes longer than all the others of a process that compiles kernels."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works it out anew each time."""
    return dtype.name


def promote(a: DType, b: DType) -> DType:
    """The type in which two operands meet: a float beats an integer, and wide beats narrow."""
    if a == b or b.kind == "bool":
        return a
    if a.kind == "bool":
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    a, b = sorted((a.stored, b.stored), key=lambda dtype: (dtype.bits, dtype.kind == "uint"))
    if a.is_float:
        return FLOAT32 if a.bits == b.bits else b
    if b.kind == "uint" and a.kind == "int":
        return _intern(f"int{min(2 * b.bits, 64)}", 1)
    return b


BOOL = _intern("bool", 1)
INDEX = _intern("index", 1)
UINT8 = _intern("uint8", 1)
UINT16 = _intern("uint16", 1)
INT8 = _intern("int8", 1)
INT16 = _intern("int16", 1)
INT32 = _intern("int32", 1)
INT64 = _intern("int64", 1)
FLOAT16 = _intern("float16", 1)
BFLOAT16 = _intern("bfloat16", 1)
FLOAT32 = _intern("float32", 1)
FLOAT64 = _intern("float64", 1)
