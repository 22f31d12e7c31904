"""DequantizePacked, which decodes the blocks of GGUF files.

Those of 32 weights are decoded by operators, which take arrays as well as a graph's values. So
constant ones reach the graph as levels and scales, and stay narrow.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tensorsmith.common.errors import ModelError
from tensorsmith.compiler import ops
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ops.attention import with_sizes
from tensorsmith.compiler.ops.precision import converted
from tensorsmith.compiler.ops.quantization import dequantize_weights
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.node import Node, converts
from tensorsmith.frontends.onnx.reader import element_type

_BLOCK = 32
_IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_TWICE_FP4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


def _half(blocks: Any, at: int) -> Any:
    low, high = (ops.cast(ops.narrow(blocks, 1, at + n, 1), "uint16") for n in range(2))
    return ops.cast(ops.bitcast(low + ops.left_shift(high, 8), "float16"), FLOAT32)


def _bytes(blocks: Any, at: int) -> Any:
    return ops.bitcast(ops.narrow(blocks, 1, at, _BLOCK), "int8")


def _nibbles(blocks: Any, at: int) -> Any:
    pairs = ops.narrow(blocks, 1, at, _BLOCK // 2)
    return ops.cast(
        ops.concatenate([ops.bitwise_and(pairs, 15), ops.right_shift(pairs, 4)], 1), "int8"
    )


def _five_bits(blocks: Any, at: int) -> Any:
    """Four bytes with the top bits come first."""
    places = np.arange(_BLOCK)
    tops = ops.right_shift(ops.gather(blocks, at + places // 8, 1), (places % 8).astype(np.uint8))
    return _nibbles(blocks, at + 4) + ops.cast(ops.bitwise_and(tops, 1), "int8") * 16


def _looked_up(table: Any, dtype: str, codes: Any) -> Any:
    return ops.gather(np.array(table, dtype), ops.cast(codes, "int32"), 0, from_end=False)


def _mxfp4(blocks: Any) -> tuple[Any, Any]:
    scales = _looked_up(2.0 ** np.arange(-128, 128), "float32", ops.narrow(blocks, 1, 0, 1))
    return _looked_up(_TWICE_FP4, "int8", _nibbles(blocks, 1)), scales


# The bytes of a block, and what gives its levels, its scale and any number to add.
_FORMATS: dict[str, tuple[int, Callable[[Any], tuple[Any, ...]]]] = {
    "gguf:q4_0": (18, lambda b: (_nibbles(b, 2) - 8, _half(b, 0))),
    "gguf:q4_1": (20, lambda b: (_nibbles(b, 4), _half(b, 0), _half(b, 2))),
    "gguf:q5_0": (22, lambda b: (_five_bits(b, 2) - 16, _half(b, 0))),
    "gguf:q5_1": (24, lambda b: (_five_bits(b, 4), _half(b, 0), _half(b, 2))),
    "gguf:q8_0": (34, lambda b: (_bytes(b, 2), _half(b, 0))),
    "gguf:q8_1": (36, lambda b: (_bytes(b, 4), _half(b, 0))),
    "gguf:iq4_nl": (18, lambda b: (_looked_up(_IQ4, "int8", _nibbles(b, 2)), _half(b, 0))),
    "gguf:mxfp4": (17, _mxfp4),
}


@converts("DequantizePacked")
def _dequantize_packed(node: Node) -> Any:
    x, name, shape = node.input(0), node.attribute("format"), node.attribute("shape")
    dtype = element_type(node.attribute("output_dtype", onnx.TensorProto.FLOAT))
    require_rank(x, "the input", 1)
    if x.dtype != "uint8" or not dtype.is_float:
        raise ModelError(f"it decodes uint8 to floats, not {x.dtype} to {dtype}")
    if not shape or min(shape) < 0 or shape[-1] % _BLOCK:
        raise ModelError(f"the shape {tuple(shape)} does not end in whole blocks")
    if not (count := math.prod(shape) // _BLOCK):
        return ops.full(shape, 0, dtype, like=with_sizes(x, (0,), "the input"))
    if name not in _FORMATS:
        return _by_onnx(node)
    size, decode = _FORMATS[name]
    checked = with_sizes(x, (count * size,), "the input")
    parts = decode(ops.reshape(checked if x.data is None else x.data, (count, size)))
    levels, scales, *offsets = (ops.reshape(part, (*shape[:-1], -1)) for part in parts)
    if isinstance(levels, np.ndarray):
        levels = node.graph.shared_constant(levels, x.name)
    y = dequantize_weights(levels, scales, None, -1, _BLOCK, rounds=False)
    if offsets:
        y = ops.reshape(ops.reshape(y, (count, _BLOCK)) + parts[2], shape)
    return converted(y, dtype)


def _by_onnx(node: Node) -> Any:
    """The larger blocks, some with long code books, are left to the onnx package."""
    packed = {node.proto.input[0]: node.constant(0)}
    try:
        results: Any = ReferenceEvaluator(node.proto, opsets={"": node.opset}).run(None, packed)
    except ValueError as error:
        raise ModelError(str(error)) from None
    return node.graph.shared_constant(results[0], node.proto.input[0])
