"""Finds weights as the model holds them, behind the casts and transposes on the way to their use.

They are packed from there, so what is narrow never exists wide.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tensorsmith.common.errors import UnsupportedError, originating_in
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.passes.constants import constant_value
from tensorsmith.compiler.graph.patterns import is_depthwise
from tensorsmith.compiler.ir.dtype import FLOAT32, as_dtype
from tensorsmith.compiler.ir.sizes import estimate, product
from tensorsmith.compiler.ops.quantization import dequantize, dequantize_weights
from tensorsmith.compiler.products.rounding import Array, in_nibbles, in_sextets
from tensorsmith.compiler.products.weight_formats import FORMATS, Format, linear, plain
from tensorsmith.runtime.cores import build_pool

# Fewer weights than this take no room worth saving.
_FEWEST = 4096
# With this many columns, a matrix has one for each token of a vocabulary.
_VOCABULARY = 30_000
# So many weights are encoded at a time, which keeps all that that takes in the cache.
_PIECE = 1 << 17
_MOST_BALANCING, _TINY = 64, 1e-30
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Held:
    """A constant that `nodes` make of `planes`: itself, or levels, scales and any zero points.

    A product with it `rounds` the activations, if the model allows that.
    """

    planes: list[Array]
    nodes: tuple[Node, ...] = ()
    block: int = 0
    rounds: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Held) or len(self.planes) != len(other.planes):
            return False
        is_alike = (self.block, self.rounds) == (other.block, other.rounds)
        return is_alike and all(map(_is_same, self.planes, other.planes))

    @staticmethod
    def behind(value: Value) -> Held | None:
        if (node := value.producer) is None:
            return None if value.data is None else Held([value.data])
        if node.operator in (dequantize, dequantize_weights):
            return _dequantized(node)
        is_exact = node.operator is ops.cast and node.inputs[0].dtype.is_half
        is_exact &= value.dtype is FLOAT32
        if node.operator is not ops.transpose and not is_exact:
            return None
        if held := Held.behind(node.inputs[0]):
            planes = [x if is_exact else x.transpose(node.arguments["axes"]) for x in held.planes]
            return replace(held, planes=planes, nodes=(*held.nodes, node))
        return None


def _is_same(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape or not np.array_equal(a[..., :1], b[..., :1]):
        return False
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b)


def _dequantized(node: Node) -> Held | None:
    levels, *tables = (x.data for x in node.inputs)
    if levels is None or levels.itemsize > 1 or not (levels.ndim and levels.size):
        return None
    if node.outputs[0].dtype.size > FLOAT32.size:
        return None
    axis, block = node.arguments["axis"] % levels.ndim, node.arguments["block"]
    along = [-1 if at == axis else 1 for at in range(levels.ndim)]
    if not 0 < len(known := [x for x in tables if x is not None]) == len(tables):
        return None
    scales, *zeros = known
    planes = [scales, *filter(np.any, zeros)]
    planes = [x if block and x.size > 1 else x.reshape(along) for x in planes]
    block = block if scales.size > 1 else 0
    # Activations are rounded in blocks of whole vectors, whose sums fit in a float.
    rounds = node.arguments.get("rounds", False) and block in (16, 32, 64, 128, 256)
    return Held([levels, *planes], (node,), block, rounds)


def chosen_matrices(value: Value) -> tuple[list[Node], Value] | None:
    """The transposes and the gather by which data picks `value` from a stack of constant matrices,
    as a mixture of experts does, and that stack."""
    nodes = []
    while (node := value.producer) and node.operator is ops.transpose and value.ndim == 3:
        if tuple(node.arguments["axes"] or ()) != (0, 2, 1):
            return None
        nodes.append(node)
        value = node.inputs[0]
    if node and is_lookup(node) and value.ndim == node.inputs[0].ndim == 3:
        return [*nodes, node], node.inputs[0]
    return None


def is_lookup(node: Node) -> bool:
    if node.operator is not ops.gather or node.arguments["axis"] != 0:
        return False
    table, indices = node.inputs
    return table.is_constant and table.dtype.is_float and not indices.is_constant


def is_large(weight: Value) -> bool:
    return weight.is_constant and estimate(product(weight.shape)) >= _FEWEST


def is_vocabulary(matrix: Value) -> bool:
    return estimate(matrix.shape[-1]) >= _VOCABULARY


def left_for_packing(graph: Graph, wanted: str | None) -> set[Node]:
    """The nodes that constant folding must leave, as they would widen or copy large weights."""
    left: set[Node] = set()
    for node in graph.nodes if wanted != "f32" else ():
        multiplies = node.operator in (ops.matmul, ops.conv) and not is_depthwise(node)
        if multiplies or is_lookup(node):
            weight = node.inputs[multiplies]
            held = Held.behind(weight) if is_large(weight) else None
            if held and (wanted or held.planes[0].itemsize < weight.dtype.size):
                left.update(held.nodes)
    return left


@dataclass(frozen=True)
class Stored:
    """Weights in the `planes` of a `format`. Each step has been divided by its one of `factors`."""

    format: Format
    planes: Sequence[Any]
    factors: Array | None = None


def in_planes(weight: Value, wanted: str | None, *, balance: bool = False) -> Stored | None:
    """A constant `weight[..., step, column]` in the format `wanted`, unless it is as narrow already
    or too small to gain."""
    held = Held.behind(weight)
    own = _as_held(held) if held else None
    if not (wanted and is_large(weight) and weight.dtype.is_float):
        return own
    row, depth = FORMATS[wanted], estimate(weight.shape[-2])
    row = FORMATS[row.finer] if row.finer and is_vocabulary(weight) else row
    gains = not own or row.bytes * own.format.block < own.format.bytes * row.block
    if depth < row.block or not (gains or wanted == "f32"):
        return own
    data = held.planes[0] if held and len(held.planes) == 1 else constant_value(weight)
    if data is None:
        return None
    name = held.nodes[0].inputs[0].name if held and held.nodes else weight.name
    with originating_in(f"weight {name!r}"):
        factors = _balancing(data) if balance and row.balanced else None
        return Stored(row, encoded(data, row, row.block, factors), factors)


def _as_held(held: Held) -> Stored | None:
    first, *tables = held.planes
    if not tables:
        return Stored(plain(as_dtype(first.dtype)), [first])
    *taps, depth, columns = first.shape
    shape = (*taps, -(-depth // held.block) if held.block else 1, columns)
    scales, zeros = tables[0], tables[1] if tables[1:] else np.zeros((), np.uint8)
    zero = float(zeros.flat[0]) if (zeros == zeros.flat[0]).all() else None
    tables = [scales, zeros] if zero is None else [scales]
    # The scales must run along the columns, and their blocks along the steps.
    if any(x.shape[-2] != shape[-2] or (held.block and x.shape != shape) for x in tables):
        return None
    is_signed = first.dtype.kind == "i"
    needed = max(int(first.max()), ~int(first.min())).bit_length() + is_signed
    bits = 4 if needed <= 4 else 6 if needed <= 6 else 8
    if bits < 8 or held.rounds:
        middle = is_signed << bits - 1
        multiple = math.lcm(held.block or 8, 16 if bits == 6 else 8)
        levels = np.zeros((*taps, depth + -depth % multiple, columns), np.uint8)
        np.add(first.view(np.uint8), middle, out=levels[..., :depth, :])
        first = in_nibbles(levels) if bits == 4 else in_sextets(levels) if bits == 6 else levels
        if zero is None:
            tables[1] = zeros.astype(np.float32) + middle
        else:
            zero += middle
    row = linear(as_dtype(scales.dtype), bits, held.block, zero, rounds=held.rounds)
    return Stored(row, [first, *(np.broadcast_to(_narrowest(x), shape) for x in tables)])


def _narrowest(table: Array) -> Array:
    with np.errstate(all="ignore"):
        narrower = (table.astype(t) for t in (np.uint8, np.float16) if t().nbytes < table.itemsize)
        return next((x for x in narrower if np.array_equal(x, table)), table)


def _by_columns(run: Callable[[Array], T], data: Array) -> list[T]:
    each = max(_PIECE // max(math.prod(data.shape[:-1]), 1), 32)
    with build_pool() as pool:
        return list(pool.map(run, np.split(data, range(each, data.shape[-1], each), -1)))


def _balancing(data: Array) -> Array:
    """How large each step's weights are, in all the columns. Training leaves small ones where
    activations are large, and those are the ones that a block's scale would lose."""

    def shares(part: Array) -> Array:
        with np.errstate(all="ignore"):
            squares = np.square(part.astype(np.float32))
            share: Array = squares @ (1 / (squares.sum(-2) + _TINY))[..., None]
        return np.asarray(np.nan_to_num(share.reshape(-1, part.shape[-2]).sum(0)))

    sizes = np.sqrt(np.sum(_by_columns(shares, data), 0) + _TINY)
    factors: Array = (sizes / sizes.max()).clip(1 / _MOST_BALANCING)
    return factors


def encoded(data: Array, row: Format, multiple: int, factors: Array | None = None) -> list[Array]:
    """The planes of `data[..., step, column]`, with zeros up to a `multiple` of steps."""
    *lead, depth, _ = data.shape
    dtype = np.float32 if as_dtype(data.dtype).is_float else data.dtype

    def piece(part: Array) -> Sequence[Array]:
        whole = np.zeros((*lead, depth + -depth % multiple, part.shape[-1]), dtype)
        whole[..., :depth, :] = part
        if row.largest < math.inf and not (largest := np.abs(whole).max()) < row.largest:
            raise UnsupportedError(f"{row.name} cannot hold {largest:g}", hint="use bf16")
        if factors is not None:
            whole[..., :depth, :] /= factors[:, None]
        return row.encode(whole)

    return [np.concatenate(parts, -1) for parts in zip(*_by_columns(piece, data), strict=True)]
