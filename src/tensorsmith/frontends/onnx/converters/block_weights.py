"""Weights that a model packs in blocks of a few bits. The graph packs their levels anew."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ops.attention import with_sizes
from tensorsmith.compiler.ops.quantization import dequantize_weights
from tensorsmith.compiler.ops.validate import normal_axis, require_rank
from tensorsmith.frontends.onnx.contrib import contributes
from tensorsmith.frontends.onnx.converters.ort_fusions import plus
from tensorsmith.frontends.onnx.node import Node

_INT8_ACTIVATIONS = 4
# The values of bitsandbytes' FP4, whose top bit is a sign, and of its NF4.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    -1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1,
]  # fmt: skip
_CODE_BOOKS = np.array([[*_FP4, *-_FP4], _NF4], np.float32)


def shaped(node: Node, position: int, *shape: int) -> NDArray[Any]:
    """A constant input, of which only the number of elements must be right."""
    data = node.constant(position)
    if data.size != math.prod(shape):
        name = node.proto.input[position]
        raise ShapeError(f"{name!r} has {data.size} elements, expected {math.prod(shape)}")
    return data.reshape(shape)


def unpacked(packed: NDArray[Any], bits: int) -> NDArray[Any]:
    """The fields of the bytes along the last axis, lowest first."""
    if packed.dtype != np.uint8:
        raise ModelError(f"packed numbers must be uint8, got {packed.dtype}")
    packed = np.atleast_1d(packed)
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))


def bit_width(node: Node, name: str = "bits") -> int:
    if (bits := node.attribute(name, 4)) not in (2, 4, 8):
        raise UnsupportedError(f"{name} must be 2, 4 or 8, got {bits}")
    return int(bits)


def _sizes(node: Node) -> tuple[int, int, int]:
    columns, depth, block = (node.attribute(name) for name in ("N", "K", "block_size"))
    if min(columns, depth) < 1 or block < 16 or block.bit_count() != 1:
        raise ModelError(f"cannot have {columns} by {depth} weights in blocks of {block}")
    return columns, depth, block


def block_weights(
    node: Node, position: int, planes: list[Any], axis: int, block: int, *, rounds: bool
) -> Any:
    """From the levels in the input at `position`, the scales and the zero points."""
    name = node.proto.input[position]
    values = [None if x is None else node.graph.shared_constant(x, name) for x in planes]
    return dequantize_weights(*values, axis, block, rounds)


@contributes("MatMulNBits", 6, "K N accuracy_level bits block_size", weight_prepacked=0)
def _matmul_n_bits(node: Node) -> Any:
    (columns, depth, block), bits, x = _sizes(node), bit_width(node), node.input(0)
    require_rank(x, "the input", 1, math.inf)
    x, blocks = with_sizes(x, (*x.shape[:-1], depth), "the input"), -(-depth // block)
    if not node.constant(1).size:
        return plus(ops.full((*x.shape[:-1], columns), 0, x.dtype, like=x), node.optional(5))
    levels = unpacked(shaped(node, 1, columns, blocks * block * bits // 8), bits)[:, :depth]
    zeros = np.array(1 << bits - 1, np.uint8)
    if (given := node.optional(3)) and given.dtype.is_float:
        zeros = shaped(node, 3, columns, blocks)
    elif given:
        zeros = unpacked(shaped(node, 3, columns, -(-blocks * bits // 8)), bits)[:, :blocks]
    if node.optional(4):
        # Each step names its block. Sorted, they are in the usual ones.
        groups = node.constant(4).reshape(-1)[:depth]
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], np.arange(depth) // block):
            raise UnsupportedError(f"g_idx must put {block} steps in each block")
        x, levels = ops.gather(x, order, -1), levels[:, order]
    rounds = node.attribute("accuracy_level", 0) == _INT8_ACTIVATIONS
    planes = [levels, shaped(node, 2, columns, blocks), zeros]
    return plus(
        x @ ops.transpose(block_weights(node, 1, planes, 1, block, rounds=rounds)), node.optional(5)
    )


@contributes("MatMulBnb4", 3, "K N block_size quant_type training_mode transB")
def _matmul_bnb4(node: Node) -> Any:
    (columns, depth, block), kind = _sizes(node), node.attribute("quant_type")
    if kind not in (0, 1):
        raise ModelError(f"quant_type must be 0 or 1, got {kind}")
    count = columns * depth
    codes = unpacked(shaped(node, 1, -(-count // 2), 1), 4)[:, ::-1].reshape(-1)[:count]
    scales = shaped(node, 2, -(-count // block))
    weights = _CODE_BOOKS[kind].astype(scales.dtype)[codes] * scales.repeat(block)[:count]
    matrix = weights.reshape(columns, depth)
    return node.input(0) @ (matrix.T if node.flag("transB", True) else matrix)


@contributes("GatherBlockQuantized", 4, "bits block_size gather_axis quantize_axis")
def _gather_block_quantized(node: Node) -> Any:
    levels, scales, zeros = node.constant(0), node.constant(2), node.known(3)
    axis = normal_axis(node.attribute("quantize_axis", 1), levels.ndim)
    require_rank(node.input(2), "the scales", levels.ndim)
    if node.input(0).dtype.is_float:
        sizes = (*levels.shape[:axis], scales.shape[axis], *levels.shape[axis + 1 :])
        scales = ops.broadcast_to(scales, sizes)
    elif node.narrow_type(0) is None:
        levels, middle = (
            unpacked(levels, bit_width(node)),
            np.array(1 << bit_width(node) - 1, np.uint8),
        )
        zeros = (
            middle if zeros is None else unpacked(zeros, bit_width(node))[..., : scales.shape[-1]]
        )
    block = node.attribute("block_size", 128) or levels.shape[axis]
    # No lookup rounds. Saying that it may lets it share the table with a product that does.
    table = block_weights(node, 0, [levels, scales, zeros], axis, block, rounds=True)
    return _rows_or_zeros(table, node.input(1), node.attribute("gather_axis", 0))


def _rows_or_zeros(table: Value, indices: Value, axis: int) -> Any:
    axis = normal_axis(axis, table.ndim)
    nearest = ops.clip(indices, -table.shape[axis], table.shape[axis] - 1)
    inside = ops.reshape(
        ops.equal(indices, nearest), (*indices.shape, *[1] * (table.ndim - axis - 1))
    )
    return ops.where(inside, ops.gather(table, nearest, axis), np.zeros((), table.dtype.numpy))
