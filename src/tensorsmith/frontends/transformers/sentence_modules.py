"""The steps from an encoder's states to one embedding, as sentence-transformers lists them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.frontends.transformers.checkpoint import find_file, read_json


def _weighted(states: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _ranks(mask: Tensor) -> Tensor:
    """From 1 up, and 0 for padding."""
    return mask.cumsum(1) * mask


# Each takes states[batch, token, feature] and mask[batch, token, 1]. The order is that of the
# flags in older files, which have the second names.
_POOLS: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("cls", "cls_token"): lambda x, mask: (x * (_ranks(mask) == 1)).sum(1),
    ("max", "max_tokens"): lambda x, mask: x.masked_fill(mask == 0, -torch.inf).amax(1),
    ("mean", "mean_tokens"): _weighted,
    ("mean_sqrt_len_tokens",) * 2: lambda x, mask: _weighted(x, mask, 0.5),
    ("weightedmean", "weightedmean_tokens"): lambda x, mask: _weighted(x, _ranks(mask)),
    ("lasttoken",) * 2: lambda x, mask: (x * mask * (_ranks(mask) == mask.sum(1, True))).sum(1),
}


class SentenceEmbedding(torch.nn.Module):
    def __init__(self, name: str, modules: list[dict[str, Any]]) -> None:
        super().__init__()
        kinds = [x["type"].rpartition(".")[2] for x in modules]
        is_known = all(x["type"].startswith("sentence_transformers.") for x in modules)
        if not is_known or kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {*_STEPS}:
            raise UnsupportedError(
                f"its modules.json lists {', '.join(x['type'] for x in modules)}",
                hint=f"a Transformer and a Pooling may be followed by {', '.join(_STEPS)}",
            )
        self.pools = _pools(_settings(name, modules[1]["path"]))
        steps = zip(kinds[2:], modules[2:], strict=True)
        self.steps = torch.nn.Sequential(*(_STEPS[kind](name, x["path"]) for kind, x in steps))

    def forward(self, states: Tensor, mask: Tensor) -> Any:
        mask = mask[..., None].to(states.dtype)
        return self.steps(torch.cat([pool(states, mask) for pool in self.pools], -1))


def _pools(settings: dict[str, Any]) -> list[Callable[[Tensor, Tensor], Tensor]]:
    flagged = [mode for mode, flag in _POOLS if settings.get(f"pooling_mode_{flag}")]
    modes = settings.get("pooling_mode", flagged or "mean")
    by_mode = {mode: pool for (mode, _), pool in _POOLS.items()}
    return [by_mode[mode] for mode in ([modes] if isinstance(modes, str) else modes)]


def _settings(name: str, folder: str) -> dict[str, Any]:
    if (settings := read_json(name, f"{folder}/config.json")) is None:
        raise ModelError(f"{name} lacks {folder}/config.json, which its modules.json needs")
    if settings.get("use_residual") or {
        settings.get(f"module_{side}_name") for side in ("input", "output")
    } - {None, "sentence_embedding"}:
        raise UnsupportedError(f"its module {folder} does more than map the sentence's embedding")
    return dict(settings)


def _filled(layer: torch.nn.Module, name: str, folder: str) -> torch.nn.Module:
    if not (path := find_file(name, f"{folder}/model.safetensors")):
        raise ModelError(f"{name} lacks {folder}/model.safetensors, and pickles are not read")
    layer.load_state_dict({key.partition(".")[2]: x for key, x in load_file(path).items()})
    return layer


def _dense(name: str, folder: str) -> torch.nn.Module:
    settings = _settings(name, folder)
    path = settings.get("activation_function", "torch.nn.Tanh")
    if not path.startswith("torch.nn."):
        raise UnsupportedError(f"its module {folder} has its own activation, {path}")
    sizes = settings["in_features"], settings["out_features"]
    linear = _filled(torch.nn.Linear(*sizes, settings.get("bias", True)), name, folder)
    return torch.nn.Sequential(linear, getattr(torch.nn, path.rpartition(".")[2])())


def _layer_norm(name: str, folder: str) -> torch.nn.Module:
    return _filled(torch.nn.LayerNorm(_settings(name, folder)["dimension"]), name, folder)


class _Normalize(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.normalize(x, dim=-1)


_STEPS: dict[str, Callable[[str, str], torch.nn.Module]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda *_: _Normalize(),
    "Dropout": lambda *_: torch.nn.Identity(),
}
