"""Recurrent layers: the simple one, the GRU and the LSTM.

The input's share of all steps is one matrix product. What is left of a step is a product of the
state with weights that are packed to be read in order, and one pass over the hidden units.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from tensorsmith.common.errors import ArgumentError
from tensorsmith.compiler.ir.build import (
    all_of,
    as_index,
    call,
    cast,
    choose,
    const,
    maximum,
    minimum,
    select,
)
from tensorsmith.compiler.ir.expr import Dim, Expr
from tensorsmith.compiler.ir.simplify import simplify
from tensorsmith.compiler.ir.sizes import ceil_divide, estimate, round_up
from tensorsmith.compiler.lang.define import compute
from tensorsmith.compiler.lang.loops import Array, Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.sums import RUN_OF_PRODUCTS, Sums
from tensorsmith.compiler.ops.expect import require_shape
from tensorsmith.compiler.ops.matrix_products import matmul
from tensorsmith.compiler.ops.movement import reshape, transpose
from tensorsmith.compiler.ops.operator import operator, require_equal
from tensorsmith.compiler.ops.precision import working_dtype
from tensorsmith.compiler.ops.validate import require_float, require_rank

# A panel's sums fill enough vector registers to hide the latency of a multiply-add.
_PANEL_UNITS = 64
_LANES = 8
# From this many weights on, the work of one step pays for sharing it among threads.
_SHARED_WEIGHTS = 1 << 17


def _softplus(x: Expr) -> Expr:
    return maximum(x, 0) + call("log1p", call("exp", -abs(x)))


# Each with the defaults of its parameters.
ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (lambda x: maximum(x, 0), ()),
    "tanh": (lambda x: call("tanh", x), ()),
    "sigmoid": (lambda x: 1 / (1 + call("exp", -x)), ()),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "leakyrelu": (lambda x, a: select(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: select(x <= a, 0, x), (1.0,)),
    "scaledtanh": (lambda x, a, b: a * call("tanh", b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: minimum(maximum(a * x + b, 0), 1), (0.2, 0.5)),
    "elu": (lambda x, a: select(x < 0, a * call("expm1", x), x), (1.0,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (_softplus, ()),
}
# By the number of gates.
_DEFAULT_ACTIVATIONS = {1: ("tanh",), 3: ("sigmoid", "tanh"), 4: ("sigmoid", "tanh", "tanh")}


@dataclass(frozen=True)
class Activation:
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, x: Expr) -> Expr:
        return ACTIVATIONS[self.name][0](x, *self.parameters)


@dataclass(frozen=True)
class Cell:
    """What one direction does in a step.

    `gates` names the blocks of the weights in their order: "h" for a simple layer, "z" (update),
    "r" (reset) and "h" for a GRU, and "i", "o", "f" and "c" for an LSTM. `clip` bounds the input of
    each gate. With `reset_after`, a GRU resets the product of the state, not the state. A
    `coupled` LSTM forgets as much as it takes in, and `memory_clip` bounds an LSTM's memory.
    """

    gates: str
    backward: bool = False
    activations: tuple[Activation, ...] = ()
    clip: float | None = None
    reset_after: bool = False
    coupled: bool = False
    memory_clip: float | None = None

    @property
    def functions(self) -> tuple[Activation, ...]:
        defaults = tuple(map(Activation, _DEFAULT_ACTIVATIONS[len(self.gates)]))
        if self.activations and len(self.activations) != len(defaults):
            raise ArgumentError(f"expected {len(defaults)} activations for each direction")
        return self.activations or defaults


def recurrent(
    x: Any,
    weight: Any,
    recurrence: Any,
    cells: Sequence[Cell],
    *,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    memory: Any = None,
    peepholes: Any = None,
) -> Any:
    """Run one of `cells` for each direction over `x[step, batch, feature]`.

    The operands are `weight[direction, gate * unit, feature]`, `recurrence[direction, gate * unit,
    unit]`, `bias[direction, 2 * gate * unit]` (the input's, then the state's), `lengths[batch]`,
    the first states `hidden` and `memory[direction, batch, unit]`, and `peepholes[direction,
    3 * unit]` for the gates i, o and f. The results are all hidden states `[step, direction, batch,
    unit]`, which are zero beyond a length, the last hidden state and, for an LSTM, the last memory.
    """
    for operand, what in (x, "the input"), (weight, "the weight"), (recurrence, "the recurrence"):
        require_rank(operand, what, 3)
    directions, rows, features = weight.shape
    projected = matmul(x, transpose(reshape(weight, (directions * rows, features))))
    panels = recurrent_panels(recurrence, len(cells[0].gates))
    return recur(projected, panels, tuple(cells), bias, lengths, hidden, memory, peepholes)


@operator
def recurrent_panels(recurrence: Tensor, gates: int) -> Tensor:
    """`recurrence` as `[direction, gate, panel, source unit, unit of the panel]`."""
    directions, rows, units = recurrence.shape
    require_equal(rows, gates * units, "the rows of the recurrence")
    width: Dim = _PANEL_UNITS
    if isinstance(units, int) and units:
        width = round_up(ceil_divide(units, ceil_divide(units, _PANEL_UNITS)), _LANES)

    def element(d: Expr, gate: Expr, panel: Expr, k: Expr, lane: Expr) -> Expr:
        unit = panel * width + lane
        weight = recurrence[d, gate * units + unit, k]
        return select(simplify(unit < units), weight, const(0, recurrence.dtype))

    return compute((directions, gates, ceil_divide(units, width), units, width), element, "panels")


@operator
def recur(
    projected: Tensor,
    panels: Tensor,
    cells: Sequence[Cell],
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
) -> tuple[Tensor, ...]:
    """The sequential part of `recurrent`."""
    require_float(projected, panels, bias, hidden, memory, peepholes)
    steps, batch, _ = projected.shape
    directions, gates, units = len(cells), len(cells[0].gates), panels.shape[3]
    state = (directions, batch, units)
    require_equal(panels.shape[0], directions, "the directions of the recurrence")
    require_equal(projected.shape[2], directions * gates * units, "the rows of all the weights")
    require_shape(bias, (directions, 2 * gates * units), "the bias")
    require_shape(lengths, (batch,), "the lengths")
    require_shape(hidden, state, "the first hidden state")
    require_shape(memory, state, "the first memory")
    require_shape(peepholes, (directions, 3 * units), "the peepholes")

    b = Loops("recurrence")
    history = b.output((steps, *state), projected.dtype, "history")
    firsts = [hidden, memory] if gates == 4 else [hidden]
    lasts = [b.output(state, projected.dtype, "last") for _ in firsts]
    alone = directions * estimate(batch, 1) == 1
    shared = alone and estimate(gates * units * units) >= _SHARED_WEIGHTS
    with b.range(directions * batch, name="task", kind="serial" if shared else "parallel") as task:
        d, n = task % directions, task // directions
        length = as_index(steps) if lengths is None else b.let(as_index(lengths[n]), "length")
        valid = all_of(length >= 0, length <= steps)
        b.check(valid, "a sequence of {} steps cannot have the length {}", steps, length)
        sequence = _Sequence(b, projected, panels, bias, peepholes, d, n, shared=shared)
        for current, first in zip(sequence.states, firsts, strict=False):
            with sequence.each_unit() as u:
                current[u] = 0 if first is None else first[d, n, u]
        with b.range(length, name="step") as step:
            backward = choose(d, [cell.backward for cell in cells])
            t = b.let(select(backward, length - 1 - step, step))
            sequence.advance(cells, t)
            with sequence.each_unit() as u:
                history[t, d, n, u] = sequence.states[0][u]
        with b.range(length, steps, name="step") as t, sequence.each_unit() as u:
            history[t, d, n, u] = 0
        for last, current in zip(lasts, sequence.states, strict=False):
            with sequence.each_unit() as u:
                last[d, n, u] = select(length > 0, current[u], 0)
    return b.finish()  # type: ignore[no-any-return]


@dataclass(eq=False)
class _Sequence:
    """Writes the steps of item `n` of the batch in direction `d`."""

    b: Loops
    projected: Tensor
    panels: Tensor
    bias: Tensor | None
    peepholes: Tensor | None
    d: Expr
    n: Expr
    shared: bool

    def __post_init__(self) -> None:
        _, self.gates, count, self.units, width = self.panels.shape
        self.real = working_dtype(self.projected.dtype)
        # An LSTM's memory, or the state of a GRU after its reset, comes second.
        self.states = [self.b.scratch(self.units, self.real, name) for name in ("hidden", "inner")]
        self.products = self.b.scratch((self.gates, count * width), self.real, "products")

    def each_unit(self) -> AbstractContextManager[Expr]:
        return self.b.range(self.units, name="unit", kind="vectorized")

    def advance(self, cells: Sequence[Cell], t: Expr) -> None:
        update = {1: self._simple, 3: self._gru, 4: self._lstm}[len(cells[0].gates)]
        if len({replace(cell, backward=False) for cell in cells}) == 1:
            update(cells[0], t)
            return
        for d, cell in enumerate(cells):
            with self.b.if_(self.d == d):
                update(cell, t)

    def _multiply(self, state: Array, first: int, stop: int) -> None:
        """Set the products of the gates from `first` up to `stop`."""
        b, (count, _, width) = self.b, self.panels.shape[2:]
        kind = "parallel" if self.shared else "serial"
        with b.range((stop - first) * count, name="panel", kind=kind) as at:
            gate, panel = first + at // count, at % count
            sums = Sums(b, [width], self.real, self.units, RUN_OF_PRODUCTS)
            with b.range(self.units, name="source") as k:
                value = state[k]
                with b.range(width, name="lane", kind="vectorized") as lane:
                    weight = cast(self.real, self.panels[self.d, gate, panel, k, lane])
                    sums.runs[lane] += value * weight
                sums.end_step(k)
            with b.range(width, name="lane", kind="vectorized") as lane:
                self.products[gate, panel * width + lane] = sums[lane]

    def _shares(self, cell: Cell, gate: str, t: Expr, u: Expr) -> tuple[Expr, Expr]:
        """What the input and what the state contribute to one unit of a gate."""
        at, rows = cell.gates.index(gate), self.gates * self.units
        row = at * self.units + u
        outer = cast(self.real, self.projected[t, self.n, self.d * rows + row])
        inner = self.products[at, u]
        if self.bias is None:
            return outer, inner
        return outer + self.bias[self.d, row], inner + self.bias[self.d, rows + row]

    def _gate(self, cell: Cell, gate: str, t: Expr, u: Expr, memory: Expr | None = None) -> Expr:
        """The input of a gate's activation."""
        outer, inner = self._shares(cell, gate, t, u)
        if memory is not None and self.peepholes is not None:
            inner += memory * self.peepholes[self.d, "iof".index(gate) * self.units + u]
        return _clipped(outer + inner, cell.clip)

    def _simple(self, cell: Cell, t: Expr) -> None:
        hidden, (f,) = self.states[0], cell.functions
        self._multiply(hidden, 0, 1)
        with self.each_unit() as u:
            hidden[u] = f(self._gate(cell, "h", t, u))

    def _gru(self, cell: Cell, t: Expr) -> None:
        (hidden, reset), (f, g) = self.states, cell.functions
        self._multiply(hidden, 0, 3 if cell.reset_after else 2)
        if not cell.reset_after:
            with self.each_unit() as u:
                reset[u] = f(self._gate(cell, "r", t, u)) * hidden[u]
            self._multiply(reset, 2, 3)
        with self.each_unit() as u:
            outer, inner = self._shares(cell, "h", t, u)
            if cell.reset_after:
                inner *= f(self._gate(cell, "r", t, u))
            kept = f(self._gate(cell, "z", t, u))
            hidden[u] = (1 - kept) * g(_clipped(outer + inner, cell.clip)) + kept * hidden[u]

    def _lstm(self, cell: Cell, t: Expr) -> None:
        (hidden, memory), (f, g, h) = self.states, cell.functions
        self._multiply(hidden, 0, 4)
        with self.each_unit() as u:
            old = memory[u]
            taken = f(self._gate(cell, "i", t, u, old))
            kept = 1 - taken if cell.coupled else f(self._gate(cell, "f", t, u, old))
            new = kept * old + taken * g(self._gate(cell, "c", t, u))
            memory[u] = _clipped(new, cell.memory_clip)
        # Apart, each of the two passes is short enough for several vectors to be under way at once.
        with self.each_unit() as u:
            new = memory[u]
            hidden[u] = f(self._gate(cell, "o", t, u, new)) * h(new)


def _clipped(x: Expr, limit: float | None) -> Expr:
    return x if limit is None else minimum(maximum(x, -limit), limit)
