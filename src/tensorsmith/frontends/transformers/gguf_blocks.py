"""From ggml's types to levels, scales and zero points, which the compiler keeps packed."""

from __future__ import annotations

from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.compiler.products.rounding import Array
from tensorsmith.runtime.cores import build_pool

# So many weights are floats at a time.
_PIECE = 1 << 18


class _Grid(NamedTuple):
    """Each `block` of weights lies on levels from 0 to `top`, which the bytes `where` choose.
    `zero` is the level of 0, unless each block has its own."""

    where: slice
    top: int
    zero: int | None
    block: int = 32


_GRIDS = {
    Type.Q4_0: _Grid(slice(2, None), 15, 8),
    Type.Q4_1: _Grid(slice(4, None), 15, None),
    Type.Q5_0: _Grid(slice(2, None), 31, 16),
    Type.Q5_1: _Grid(slice(4, None), 31, None),
    Type.Q2_K: _Grid(slice(16, 80), 3, None, 16),
    Type.Q3_K: _Grid(slice(0, 96), 7, 4, 16),
    Type.Q4_K: _Grid(slice(16, None), 15, None),
    Type.Q5_K: _Grid(slice(16, None), 31, None),
    Type.Q6_K: _Grid(slice(0, 192), 63, 32, 16),
    Type.TQ2_0: _Grid(slice(0, 64), 3, 1),
    Type.IQ4_NL: _Grid(slice(2, None), 240, 127),
}
_FLOATS = {Type.F32: np.float32, Type.F16: np.float16, Type.BF16: np.int16}


def is_kept(kind: Type) -> bool:
    """Whether weights of this type keep their values. The others are rounded to Q8_0."""
    return kind in (*_GRIDS, *_FLOATS, Type.Q8_0)


def planes(tensor: Any) -> list[Array]:
    """The floats of `tensor`, where int16 stands for bfloat16, or else its levels with a scale
    and any zero point for each block of its last axis."""
    kind, data = tensor.tensor_type, np.asarray(tensor.data)
    try:
        if data.ndim == 1:
            return [np.array(gguf.dequantize(data, kind))]
        if kind in _FLOATS:
            return [data.view(_FLOATS[kind]).copy()]
        size, length = gguf.GGML_QUANT_SIZES[kind]
        blocks, each = data.reshape(-1, length), _PIECE // size
        with build_pool() as pool:
            pieces = np.split(blocks, range(each, len(blocks), each))
            parts = list(pool.map(lambda piece: _unpacked(piece, kind), pieces))
    except NotImplementedError:
        raise UnsupportedError(f"its weight {tensor.name!r} has the type {kind.name}") from None
    found = [np.concatenate(x).reshape(*data.shape[:-1], -1) for x in zip(*parts, strict=True)]
    if not all(np.isfinite(table).all() for table in found[1:]):
        raise ModelError(f"it is damaged: {tensor.name!r} has scales that are not finite")
    return found


@np.errstate(all="ignore")
def _unpacked(blocks: Array, kind: Type) -> list[Array]:
    """gguf knows where each type has its bits. What it makes of the lowest and of the highest
    level gives the scale, and with that each weight's level."""
    if (grid := _GRIDS.get(kind)) is None:
        if kind is not Type.Q8_0:
            blocks = gguf.quantize(gguf.dequantize(blocks, kind).reshape(-1, 32), Type.Q8_0)
        return [blocks[:, 2:].view(np.int8), blocks[:, :2].view(np.float16).astype(np.float32)]

    def end(byte: int) -> Array:
        filled = blocks.copy()
        filled[:, grid.where] = byte
        return gguf.dequantize(filled, kind).reshape(-1, grid.block)[:, :1].astype(np.float64)

    low, high = end(0), end(0xFF)
    steps, is_flat = ((high - low) / grid.top).astype(np.float32), low == high
    above = gguf.dequantize(blocks, kind).reshape(-1, grid.block) - low.astype(np.float32)
    levels = np.rint(above / np.where(is_flat, 1, steps)).clip(0, grid.top)
    if grid.zero is not None:
        return [(levels - grid.zero).astype(np.int8), steps]
    scales = np.where(is_flat, 1, steps)
    return [levels.astype(np.uint8), scales, (-low / scales).astype(np.float32)]
