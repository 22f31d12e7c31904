"""ONNX's recurrent layers."""

from __future__ import annotations

from typing import Any

from tensorsmith.common.errors import ModelError, ShapeError
from tensorsmith.compiler import ops
from tensorsmith.compiler.ir.sizes import different_size
from tensorsmith.compiler.ops.recurrent import ACTIVATIONS, Activation, Cell, recurrent
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.onnx.node import Node, converts

_GATES = {"RNN": "h", "GRU": "zrh", "LSTM": "iofc"}
_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(node: Node) -> list[Activation]:
    """Those of all directions. Each takes the next alpha and beta, if it has a use for them."""
    supplies = [iter(node.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")]
    activations = []
    for given in node.attribute("activations", ()):
        name = given.decode(errors="replace").lower()
        if name not in ACTIVATIONS:
            raise ModelError(f"there is no activation {name!r}")
        activations.append(Activation(name, tuple(map(next, supplies, ACTIVATIONS[name][1]))))
    return activations


def _cells(node: Node) -> list[Cell]:
    direction, activations = node.attribute("direction", "forward"), _activations(node)
    if direction not in _BACKWARD:
        raise ModelError(f"the direction cannot be {direction!r}")
    # The default of a simple layer lists two activations whatever its direction, and so do models.
    each = 1 if node.proto.op_type == "RNN" else -(-len(activations) // len(_BACKWARD[direction]))
    return [
        Cell(
            _GATES[node.proto.op_type],
            backward,
            tuple(activations[at * each : (at + 1) * each]),
            node.attribute("clip", None),
            reset_after=node.flag("linear_before_reset"),
            coupled=node.flag("input_forget"),
        )
        for at, backward in enumerate(_BACKWARD[direction])
    ]


@converts(*_GATES)
def _recurrent(node: Node) -> Any:
    batch_first, recurrence = node.flag("layout"), node.input(2)
    require_rank(recurrence, "the recurrence", 3)
    units = recurrence.shape[2]
    if different_size(stated := node.attribute("hidden_size", units), units):
        raise ShapeError(f"hidden_size is {stated}, but the recurrence has {units} units")

    def swapped(value: Any) -> Any:
        return ops.transpose(value, (1, 0, 2)) if batch_first and value is not None else value

    history, *lasts = recurrent(
        swapped(node.input(0)),
        node.input(1),
        recurrence,
        _cells(node),
        bias=node.optional(3),
        lengths=node.optional(4),
        hidden=swapped(node.optional(5)),
        memory=swapped(node.optional(6)),
        peepholes=node.optional(7),
    )
    return ops.transpose(history, (2, 0, 1, 3)) if batch_first else history, *map(swapped, lasts)
