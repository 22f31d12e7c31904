"""Plain signatures for the operators whose own are shaped by the frontends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsmith.compiler.ir.build import Operand
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops import creation
from tensorsmith.compiler.ops.einsum import einsum as _einsum
from tensorsmith.compiler.ops.movement import triangle
from tensorsmith.compiler.ops.operator import Operator, Traced
from tensorsmith.compiler.ops.recurrent import Cell, recurrent
from tensorsmith.compiler.ops.resize import Interpolation
from tensorsmith.compiler.ops.resize import resize as _resize
from tensorsmith.compiler.ops.validate import require_rank


def _made(like: Any, operator: Operator, *arguments: Any) -> Any:
    if isinstance(like, Traced):
        return like.record(operator, operator.bind(*arguments))
    return (operator.function if isinstance(like, Tensor) else operator)(*arguments)


def full(shape: Sequence[Dim], value: Operand, dtype: Any = "float32", *, like: Any = None) -> Any:
    """`value` in every element. It is an array, or else of the kind and the graph of `like`."""
    return _made(like, creation.full, shape, value, dtype)


def arange(count: Dim, *, dtype: Any = "int64", like: Any = None) -> Any:
    """The numbers from 0 up to `count`. `like` is as in `full`."""
    return _made(like, creation.arange, count, 0, 1, dtype)


def eye(size: Dim, *, dtype: Any = "float32", like: Any = None) -> Any:
    """The identity matrix. `like` is as in `full`."""
    return _made(like, creation.eye, size, size, 0, dtype)


def triu(x: Any, offset: Dim = 0) -> Any:
    """The matrices of `x` with zeros below the diagonal that is `offset` above the main one."""
    return triangle(x, offset)


def tril(x: Any, offset: Dim = 0) -> Any:
    """The matrices of `x` with zeros above the diagonal that is `offset` above the main one."""
    return triangle(x, offset, upper=False)


def einsum(equation: str, *operands: Any) -> Any:
    """As `numpy.einsum`: the sum, over the labels that the result lacks, of the product."""
    return _einsum(equation, operands)


def resize(
    x: Any,
    sizes: Sequence[Dim],
    mode: str = "nearest",
    *,
    align_corners: bool = False,
    antialias: bool = False,
) -> Any:
    """`x` with `sizes` along its last axes, by the `mode` "nearest", "linear" or "cubic".

    Elements stand at the centres of their pixels, unless `align_corners` keeps both ends in place.
    With `antialias`, shrinking averages all the elements that a result covers.
    """
    coordinates = "align_corners" if align_corners else "half_pixel"
    how = Interpolation(mode, coordinates, antialias=antialias, exclude_outside=antialias)
    return _resize(x, sizes, how)


def _layer(gates: str, x: Any, weight: Any, recurrence: Any, **operands: Any) -> Any:
    cells = [Cell(gates, backward, reset_after=gates == "rzh") for backward in (False, True)]
    require_rank(weight, "the weight", 3)
    return recurrent(x, weight, recurrence, cells[: weight.shape[0]], **operands)


def rnn(x: Any, weight: Any, recurrence: Any, bias: Any = None, hidden: Any = None) -> Any:
    """A layer with tanh over `x[step, batch, feature]`, from the state `hidden` or from zeros.

    The operands are `weight[direction, unit, feature]`, `recurrence[direction, unit, unit]` and
    `bias[direction, 2 * unit]`, the input's and then the state's. A second direction runs backward.
    It gives all states, `[step, direction, batch, unit]`, and the last, `[direction, batch, unit]`.
    """
    return _layer("h", x, weight, recurrence, bias=bias, hidden=hidden)


def gru(x: Any, weight: Any, recurrence: Any, bias: Any = None, hidden: Any = None) -> Any:
    """As `rnn`, with rows for PyTorch's gates in its order: reset, update, new."""
    return _layer("rzh", x, weight, recurrence, bias=bias, hidden=hidden)


def lstm(
    x: Any, weight: Any, recurrence: Any, bias: Any = None, hidden: Any = None, memory: Any = None
) -> Any:
    """As `rnn`, with rows for the gates input, forget, cell and output. The last `memory` is a
    third result."""
    return _layer("ifco", x, weight, recurrence, bias=bias, hidden=hidden, memory=memory)
