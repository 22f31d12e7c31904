"""TensorFlow Lite's matrix products and its LSTM."""

from __future__ import annotations

from typing import Any

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.sizes import same_size
from tensorsmith.compiler.ops.movement import squeeze, stack
from tensorsmith.compiler.ops.recurrent import Activation, Cell, recurrent
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.tflite.step import Step, converts, quantized

# Where an LSTM has its inputs. Those of the gates come in the order i, f, c, o.
_WEIGHTS, _RECURRENCES, _BIASES, _STATE = range(1, 5), range(5, 9), range(12, 16), (18, 19)
_EXTRAS = {"peepholes": range(9, 12), "a projection": (16, 17), "normalisation": range(20, 24)}
_CELL_ACTIVATIONS = {1: "relu", 4: "tanh"}


@converts("FULLY_CONNECTED")
def _fully_connected(step: Step) -> Any:
    x, weight, bias = step.input(0), step.input(1, 2), step.bias(2, 0, 1)
    if step["weights_format"]:
        raise UnsupportedError("shuffled weights are not supported")
    if not step["keep_dims"] and not (x.ndim == 2 and same_size(x.shape[1], weight.shape[1])):
        x = ops.reshape(x, (-1, weight.shape[1]))
    result = x @ ops.transpose(weight, (1, 0))
    return result if bias is None else result + ops.reshape(bias, weight.shape[:1])


@converts("BATCH_MATMUL")
def _batch_matmul(step: Step) -> Any:
    def operand(position: int, option: str) -> Any:
        require_rank(x := step.input(position), f"input {position}", 2, float("inf"))
        return ops.transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if step[option] else x

    return operand(0, "adjoint_x") @ operand(1, "adjoint_y")


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(step: Step) -> Any:
    extras = [name for name, positions in _EXTRAS.items() if any(map(step.has, positions))]
    extras += ["diagonal recurrence"] * step["diagonal"] + ["coupled gates"] * (not step.has(1))
    extras += ["this activation"] * (step["cell_activation"] not in _CELL_ACTIVATIONS)
    if extras:
        raise UnsupportedError(f"an LSTM with {' and '.join(extras)} is not supported")

    def by_time(x: Value) -> Any:
        return x if step["time_major"] else ops.transpose(x, (1, 0, 2))

    weight, recurrence, bias = (
        stack([ops.concatenate([step.input(at, rank) for at in positions])])
        for positions, rank in ((_WEIGHTS, 2), (_RECURRENCES, 2), (_BIASES, 1))
    )
    inner = Activation(_CELL_ACTIVATIONS[step["cell_activation"]])
    limit = step["cell_clip"] if step["cell_clip"] > 0 else None
    cell = Cell("ifco", activations=(Activation("sigmoid"), inner, inner), memory_clip=limit)
    hidden, memory = (stack([step.input(at, 2)]) for at in _STATE)
    x, bias = by_time(step.input(0, 3)), ops.pad(bias, [(0, 0), (0, bias.shape[1])])
    history, *lasts = recurrent(
        x, weight, recurrence, [cell], bias=bias, hidden=hidden, memory=memory
    )
    for tensor, last in zip(map(step.tensor, _STATE), lasts, strict=True):
        step.frame.items[tensor] = quantized(squeeze(last, [0]), tensor)
    return by_time(squeeze(history, [1]))
