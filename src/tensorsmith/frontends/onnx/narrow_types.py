"""ONNX's types of under 8 bits, and its floats of 8.

A graph holds their values in a wider type, which holds all of them exactly. Only a library's inputs
and outputs have their bits, in a byte each, as ml_dtypes does.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.ir.dtype import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType, byte_named
from tensorsmith.compiler.ops.precision import converted, widened
from tensorsmith.compiler.ops.quantization import round_mantissa, round_to_power

# None of them has more than three bits of mantissa, and a bfloat16 has four besides.
_UNUSED_BITS = 4


@dataclass(frozen=True)
class NarrowType:
    """`name` is that of ONNX's schemas, and `numpy` has one element to a byte."""

    name: str
    numpy: np.dtype[Any]

    @property
    def held_in(self) -> DType:
        return BFLOAT16 if "float" in self.name else UINT8 if "uint" in self.name else INT8

    @property
    def info(self) -> Any:
        describe: Any = ml_dtypes.finfo if self.held_in.is_float else ml_dtypes.iinfo
        return describe(self.numpy)

    @property
    def outside(self) -> DType:
        """What a library calls it."""
        return byte_named(self.numpy.name)

    def from_bits(self, x: Value) -> Narrow:
        with np.errstate(all="ignore"):
            values = np.arange(256, dtype=np.uint8).view(self.numpy).astype(np.float32)
        return Narrow(_looked_up(values.astype(self.held_in.numpy), ops.bitcast(x, UINT8)), self)

    def to_bits(self, x: Value) -> Any:
        if not self.held_in.is_float:
            return ops.bitwise_and(ops.bitcast(x, UINT8), (1 << self.info.bits) - 1)
        halves = np.arange(0, 1 << 16, 1 << _UNUSED_BITS).astype(np.uint16).view(BFLOAT16.numpy)
        with np.errstate(all="ignore"):
            codes = halves.astype(np.float32).astype(self.numpy).view(np.uint8)
        return _looked_up(codes, ops.right_shift(ops.bitcast(x, "uint16"), _UNUSED_BITS))

    def cast(self, x: Value, *, saturate: bool = True, mode: str = "up") -> Narrow:
        """Integers keep their low bits. `mode` is how float8e8m0 rounds."""
        info = self.info
        if not self.held_in.is_float:
            low = ops.bitwise_and(converted(x, INT32) - int(info.min), (1 << info.bits) - 1)
            return Narrow(ops.cast(low + int(info.min), self.held_in), self)
        x = widened(x) if x.dtype.is_float else converted(x, FLOAT32)
        smallest, largest = float(info.smallest_normal), float(info.max)
        with np.errstate(all="ignore"):
            beyond = largest if saturate else float(np.float32(np.inf).astype(self.numpy))
        if info.nmant:
            rounded = round_mantissa(x, info.nmant, smallest, largest, beyond)
        elif mode in ("up", "down", "nearest"):
            rounded = round_to_power(converted(x, FLOAT32), mode, saturate)
        else:
            raise ModelError(f"round_mode cannot be {mode!r}")
        return Narrow(ops.cast(rounded, self.held_in), self)


@dataclass(frozen=True)
class Narrow:
    """A tensor of a narrow `type`, whose elements are those of `value`."""

    value: Value
    type: NarrowType


def _looked_up(table: NDArray[Any], indices: Value) -> Any:
    return ops.gather(table, ops.cast(indices, INT32), 0, from_end=False)


NARROW_TYPES = {
    code: NarrowType(name.lower(), np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)))
    for name, code in onnx.TensorProto.DataType.items()
    if name.removeprefix("U") in ("INT2", "INT4") or name.startswith(("FLOAT4", "FLOAT6", "FLOAT8"))
}
_BY_DTYPE = {one.numpy: one for one in NARROW_TYPES.values()}


def constant(graph: Graph, data: NDArray[Any], name: str) -> Value | Narrow:
    """A weight of any type."""
    if (narrow := _BY_DTYPE.get(data.dtype)) is None:
        return graph.shared_constant(data, name)
    exact = data.astype(np.float32) if narrow.held_in.is_float else data
    return Narrow(graph.shared_constant(exact.astype(narrow.held_in.numpy), name), narrow)
