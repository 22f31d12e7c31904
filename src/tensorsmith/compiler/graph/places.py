"""Values that are stored inside a larger one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.movement import concatenate, copy
from tensorsmith.compiler.ops.operator import operator
from tensorsmith.compiler.products.plans import Inside


@dataclass(frozen=True, eq=False)
class Place:
    """From `start` on along `axis` of the whole with the number `whole`, which is `size` long there
    and stored in `order`."""

    whole: int
    order: tuple[int, ...]
    axis: int
    start: Dim
    size: Dim

    def as_stored(self) -> Inside:
        return Inside(self.order.index(self.axis), self.start, self.size)


@operator
def put(x: Tensor, place: Place) -> Tensor:
    """`x`, stored at `place`."""
    result: Tensor = copy(x)
    return result


@operator
def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`concatenate`, of parts that were put in their places. Only state's old part is not."""
    result: Tensor = concatenate(parts, axis)
    return result


def place_of(value: Value) -> Place | None:
    node = value.producer
    return node.arguments["place"] if node and node.operator is put else None
