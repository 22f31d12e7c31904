"""The nodes that the host program carries out itself: reads, seeds, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorsmith.compiler.ir.dtype import UINT8, DType
from tensorsmith.compiler.ir.expr import Expr, Var
from tensorsmith.compiler.ir.sizes import Shape
from tensorsmith.compiler.lang.operations import Operation, Tensor
from tensorsmith.compiler.ops.operator import operator

Type: TypeAlias = tuple[DType, Shape]


@dataclass(eq=False, repr=False)
class HostOp(Operation):
    """Stands for results that no kernel computes. Layout and fusion treat it as opaque."""


@operator
def read(x: Tensor, symbols: Sequence[Var]) -> Tensor:
    """Gives `symbols` the values of the elements of the vector `x`. The result is empty."""
    return HostOp("read").define([(UINT8, (0,))])[0]


@operator
def draw(symbol: Var, fresh: bool = True) -> Tensor:
    """Gives `symbol` a seed, which if `fresh` is another each time. The result is empty."""
    return HostOp("draw").define([(UINT8, (0,))])[0]


@operator
def branch(
    operands: Sequence[Tensor], condition: Expr, types: Sequence[Type], uses: Sequence[Var]
) -> tuple[Tensor, ...]:
    """The outputs of the first subgraph if `condition` holds, else those of the second.

    Both take all of `operands`, and `uses` are the symbols that they take from outside. Where
    their sizes differ, `types` has a symbol that the node binds.
    """
    return HostOp("branch").define(types)


@operator
def repeat(
    operands: Sequence[Tensor],
    counter: Var,
    limit: Expr | None,
    begins: Expr,
    carried: int,
    types: Sequence[Type],
    uses: Sequence[Var],
) -> tuple[Tensor, ...]:
    """Runs the subgraph for `counter` from 0 up to `limit`, if `begins` holds.

    The first `carried` outputs of each trip replace as many operands for the next. The others in
    `types` are stacked. One output more, if there is one, says whether to go on. The node binds
    the sizes that vary from trip to trip, and the number of trips.
    """
    return HostOp("repeat").define(types)
