"""Takes the observers of fake quantisation out of a trace, since they have done their work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tensorsmith.common.errors import UnsupportedError

_SWITCHES = ("observer_enabled", "static_enabled", "fake_quant_enabled", "learning_enabled")


def refuse_observing() -> None:
    raise UnsupportedError(
        "its fake quantisation is still observing, so each call would change the model",
        hint="call model.apply(torch.ao.quantization.disable_observer) first",
    )


@contextmanager
def fixed_switches(model: torch.nn.Module) -> Iterator[None]:
    """Most fake quantisers branch on buffers, which tracing cannot. Lists hide those meanwhile."""
    with ExitStack() as undo:
        for module in model.modules():
            kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
            if "FakeQuantizeBase" not in kinds or "FusedMovingAvg" in kinds:
                continue
            buffers = dict(module.named_buffers(recurse=False))
            switches = {name: buffers[name].tolist() for name in _SWITCHES if name in buffers}
            if "FixedQParams" in kinds:
                switches["observer_enabled"] = [0]
            if switches.get("static_enabled", switches.get("observer_enabled")) == [1]:
                refuse_observing()
            vars(module).update(switches)
            for name in switches:
                undo.callback(vars(module).pop, name)
        yield


_FUSED = torch.ops.aten.fused_moving_avg_obs_fake_quant.default
_UNCHANGING = "tensorsmith::observed_fake_quant"
torch.library.define(
    _UNCHANGING,
    "(Tensor x, Tensor observes, Tensor quantizes, Tensor least, Tensor most, Tensor scale, "
    "Tensor zero, float rate, int low, int high, int axis, bool rows=False, bool even=False) "
    "-> Tensor",
)
torch.library.register_fake(_UNCHANGING, lambda x, *_: torch.empty_like(x))


@contextmanager
def unchanging(module: torch.fx.GraphModule) -> Iterator[None]:
    """The fused fake quantiser declares that it writes its buffers, which would make them state.
    Meanwhile, an operator that only reads them stands in."""
    nodes = [node for node in module.graph.nodes if node.target is _FUSED]

    def point_at(operator: Any) -> None:
        for node in nodes:
            node.target = operator
        if nodes:
            module.recompile()

    point_at(torch.ops.tensorsmith.observed_fake_quant.default)
    try:
        yield
    finally:
        point_at(_FUSED)
