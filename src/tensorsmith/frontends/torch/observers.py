"""Takes the observers of fake quantisation out of a trace, since they have done their work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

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


@torch.library.custom_op("tensorsmith::observed_fake_quant", mutates_args=())
def _observed(
    x: Tensor, buffers: list[Tensor], low: int, high: int, axis: int, per_row: bool, symmetric: bool
) -> Tensor:
    raise NotImplementedError("it exists only in traces")


_observed.register_fake(lambda x, *_: torch.empty_like(x))


def _unchanging(x: Tensor, *arguments: Any) -> Any:
    """PyTorch's own operator declares that it writes its buffers, which would make them state."""
    buffers, (_, *options) = arguments[:6], arguments[6:]
    return _observed(x, list(buffers), *[*options, False, False][:5])


DECOMPOSITIONS = {torch.ops.aten.fused_moving_avg_obs_fake_quant.default: _unchanging}
