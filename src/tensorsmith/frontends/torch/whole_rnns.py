"""Keeps RNN, GRU and LSTM layers whole.

PyTorch finds the shapes of these by unrolling them, which fixes the length of the sequence. So
they are traced as an operator of our own, which has shapes and nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ops.movement import concatenate, reshape, transpose
from tensorsmith.compiler.ops.recurrent import Activation, Cell, recurrent
from tensorsmith.frontends.torch.call import CONVERTERS, Call, refuse_training

_CELLS: dict[str, Callable[..., Cell]] = {
    "lstm": partial(Cell, "ifco"),
    "gru": partial(Cell, "rzh", reset_after=True),
    "rnn_tanh": partial(Cell, "h"),
    "rnn_relu": partial(Cell, "h", activations=(Activation("relu"),)),
}


@torch.library.custom_op("tensorsmith::recurrent_layer", mutates_args=())
def _layer(
    kind: str, x: Tensor, states: list[Tensor], weights: list[Tensor], biases: list[Tensor]
) -> list[Tensor]:
    """One layer over `x[step, batch, feature]`. Each direction has two weights and two biases."""
    raise UnsupportedError("this operator exists only to be compiled")


@_layer.register_fake
def _shapes(
    kind: str, x: Tensor, states: list[Tensor], weights: list[Tensor], biases: list[Tensor]
) -> list[Tensor]:
    directions, batch, units = states[0].shape
    history = x.new_empty((x.shape[0], batch, directions * units))
    return [history, *(x.new_empty(state.shape) for state in states)]


def _layers(
    kind: str,
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if train and dropout:
        refuse_training(f"the dropout of an {kind}")
    states = [state] if isinstance(state, Tensor) else list(state)
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        rows = range(layer * directions, (layer + 1) * directions)
        own = [parameters[row * each : (row + 1) * each] for row in rows]
        weights = [weight for group in own for weight in group[:2]]
        biases = [bias for group in own for bias in group[2:]]
        x, *final = _layer(kind, x, [s[rows.start : rows.stop] for s in states], weights, biases)
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _is_plain(x: Any, state: Any, parameters: Any, *options: Any) -> bool:
    """Packed sequences and projections are left to PyTorch."""
    if not options or not isinstance(options[0], bool):
        return False
    return isinstance(state, Tensor) or bool(state[0].shape[-1] == state[1].shape[-1])


class KeptWhole(TorchFunctionMode):
    """For tracing a module."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kind = getattr(func, "__name__", "")
        if kind in _CELLS and func is getattr(torch, kind) and not kwargs and _is_plain(*args):
            return _layers(kind, *args)
        return func(*args, **(kwargs or {}))


def _decompose(kind: str, *args: Any) -> Any:
    if _is_plain(*args):
        return _layers(kind, *args)
    return getattr(torch.ops.aten, kind).input.decompose(*args)


# For a program that was traced already.
DECOMPOSITIONS = {getattr(torch.ops.aten, k).input: partial(_decompose, k) for k in _CELLS}


def _convert(
    call: Call, kind: str, x: Value, states: list[Value], weights: list[Value], biases: list[Value]
) -> list[Value]:
    directions = len(weights) // 2

    def stacked(parts: list[Value], *shape: Any) -> Any:
        return reshape(concatenate(parts), (directions, *shape)) if parts else None

    history, *finals = recurrent(
        x,
        stacked(weights[0::2], *weights[0].shape),
        stacked(weights[1::2], *weights[1].shape),
        [_CELLS[kind](backward=at == 1) for at in range(directions)],
        bias=stacked(biases, -1),
        **dict(zip(("hidden", "memory"), states, strict=False)),
    )
    steps, _, batch, units = history.shape
    return [reshape(transpose(history, (0, 2, 1, 3)), (steps, batch, directions * units)), *finals]


CONVERTERS[torch.ops.tensorsmith.recurrent_layer.default] = _convert
