"""Where the elements of an intermediate tensor are kept."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass

from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.expr import ZERO, Dim, Expr, Load
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.sizes import ceil_divide, product
from tensorsmith.compiler.ir.stmt import Stmt
from tensorsmith.compiler.ir.traverse import map_accesses
from tensorsmith.compiler.lang.lowering.demand import Region
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.stage import Stage


@dataclass(frozen=True, eq=False)
class Storage:
    """`buffer` holds a tensor from the element `origin` on, with its axes in `order`.

    A `split` names the place in that order of an axis that is stored in panels, and their width.
    """

    buffer: Buffer
    origin: tuple[Expr, ...]
    order: tuple[int, ...]
    split: tuple[int, int] | None = None

    def element(self, indices: tuple[Expr, ...]) -> Load:
        pairs = ((indices[at], self.origin[at]) for at in self.order)
        stored = [index if first is ZERO else index - first for index, first in pairs]
        if self.split:
            at, width = self.split
            stored.append(stored[at] % width)
            stored[at] //= width
        return Load(self.buffer, tuple(stored))


def storage_for(tensor: Tensor, stage: Stage, region: Region, simplify: Simplifier) -> Storage:
    """Room for `region` of `tensor`, which for a tile is constant if its size has a bound."""
    places = {axis: at for at, axis in enumerate(getattr(stage.op, "axis", ()))}
    order = tuple(places[axis] for axis in stage.storage_order) or tuple(range(tensor.ndim))
    extents = [region[at].extent for at in order]
    shape = [capacity(n, simplify) if stage.site else simplify.size(n) for n in extents]
    split = None
    if stage.storage_split:
        axis, width = stage.storage_split
        split = order.index(places[axis]), width
        shape[split[0]] = ceil_divide(shape[split[0]], width)
        shape.append(width)
    for at, axis in reversed(list(enumerate(stage.storage_order[:-1]))):
        if axis in stage.alignments:
            shape[at + 1] = _padded(
                shape[at + 1], product(shape[at + 2 :]), *stage.alignments[axis]
            )
    sizes = tuple(map(simplify.size, shape))
    buffer = Buffer(tensor.name, tensor.dtype, sizes, stage.scope, tensor.device)
    return Storage(buffer, tuple(span.first for span in region), order, split)


# Tile sizes are small, and a larger bound would waste memory when the real size is far below it.
_LARGEST_BOUND = 4096


def capacity(extent: Expr, simplify: Simplifier) -> Dim:
    size = simplify.size(extent)
    if isinstance(size, int) or not simplify.proves(size <= _LARGEST_BOUND):
        return size
    return bisect_left(range(_LARGEST_BOUND), True, key=lambda n: simplify.proves(size <= n))


def largest(extent: Expr, simplify: Simplifier) -> int | None:
    """The size of a tile that can hold `extent` elements, if it has a constant one."""
    size = capacity(extent, simplify)
    return size if isinstance(size, int) else None


def locate(stmt: Stmt, storage: Mapping[Buffer, Storage]) -> Stmt:
    """Turn accesses to tensors into accesses to their storage."""

    def element(load: Load) -> Load:
        kept = storage.get(load.buffer)
        return kept.element(load.indices) if kept else load

    return map_accesses(stmt, element)


def _padded(size: Dim, stride: Dim, factor: int, offset: int) -> Dim:
    """The least size from `size` up whose product with `stride` is `offset` modulo `factor`.

    Padding comes in whole strides. Where they cannot reach `offset`, they reach the next residue.
    """
    if not isinstance(stride, int):
        return size
    step = math.gcd(stride, factor)
    period = factor // step
    wanted = -(-offset // step) * pow(stride // step, -1, period)
    return size + (wanted - size) % period
