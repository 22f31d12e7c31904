"""What transformers calls for masks, attention and experts, while a decoder is traced.

Attention becomes one operator, so none of transformers' caches is traced, and the cache is ours.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from tensorsmith.common.errors import UnsupportedError

NAME = "tensorsmith"
# What attention is handed that changes nothing in it.
_HARMLESS = """cache_position dropout is_causal logits_to_keep output_attentions
output_hidden_states output_router_logits position_ids sliding_window use_cache"""


@torch.library.custom_op("tensorsmith::attend", mutates_args=())
def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> torch.Tensor:
    raise UnsupportedError("this attention has a cache only in a compiled library")


@attend.register_fake
def _result(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: Any) -> torch.Tensor:
    return query.new_empty(*query.shape[:-1], values.shape[-1])


@torch.library.custom_op("tensorsmith::recall", mutates_args=())
def recall(query: torch.Tensor, scale: float) -> torch.Tensor:
    """Attention to what an encoder has left in the cache."""
    raise UnsupportedError("this attention has a cache only in a compiled library")


recall.register_fake(lambda query, _: query.new_empty(query.shape))


@dataclass(frozen=True)
class _Mask:
    sees: Callable[..., torch.Tensor]
    window: int | None

    def require_causal(self) -> None:
        """Ask it about the positions on both sides of every edge that it could have."""
        edge = self.window or 1 << 20
        near = torch.tensor([0, 1, 2, edge - 1, edge, edge + 1, 2 * edge, 2 * edge + 1])
        query, key, first = near[:, None], near, torch.tensor(0)
        wanted = (key <= query) & (key > query - (self.window or 1 << 30))
        if not (self.sees(first, first, query, key) == wanted).all():
            raise UnsupportedError("its attention is not causal, or has a mask other than a window")


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)


def _attention(
    module: Any,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    if mask is None and module.config.is_encoder_decoder:
        return recall(query.transpose(1, 2), scale), None
    given = {name for name, value in others.items() if value is not None}
    if extra := given - set(_HARMLESS.split()) or (set() if isinstance(mask, _Mask) else {"mask"}):
        raise UnsupportedError(f"its attention has its own {min(extra)!r}")
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        mask.require_causal()
    operands = (x.transpose(1, 2) for x in (query, keys, values))
    return attend(*operands, scale, mask.window, softcap), None


def _experts(experts: Any, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> Any:
    """Each token meets only the matrices of its `chosen` experts."""
    each, chosen = chosen.shape[1], chosen.reshape(-1)

    def project(rows: torch.Tensor, name: str) -> Any:
        matrices = getattr(experts, name)[chosen]
        rows = (rows[:, None] @ (matrices if experts.is_transposed else matrices.mT))[:, 0]
        return rows + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else rows

    if getattr(experts, "has_post_expert_norm", False):
        raise UnsupportedError("its experts have norms of their own")
    rows = x[:, None].expand(-1, each, -1).reshape(-1, x.shape[-1])
    if experts.has_gate:
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    return (project(rows, "down_proj").reshape(-1, each, x.shape[-1]) * shares[..., None]).sum(1)


AttentionMaskInterface.register(NAME, _mask)
AttentionInterface.register(NAME, _attention)
ExpertsInterface.register(NAME, _experts)
