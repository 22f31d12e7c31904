"""What a GGUF file says of its model, and transformers overlooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import transformers

from tensorsmith.common.errors import UnsupportedError

# A setting of transformers, by the key that follows the architecture's name.
_SETTINGS = {
    "attention.key_length_swa": "head_dim",
    "attention.key_length": "head_dim",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "context_length": "n_positions",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "feed_forward_length": "n_inner",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "vocab_size": "vocab_size",
}
# The file does not say that these, by their numbers of layers, scale attention by their width.
_LARGEST_GEMMAS = (("gemma2", 46), ("gemma3_text", 62))
_ROTATING_A_PART = ("nemotron", "phi3", "stablelm", "minimax_m2")


def completed_config(
    found: dict[str, Any], own: Mapping[str, Any], tables: Mapping[str, Any]
) -> Any:
    """`found` is what transformers made of the `own` keys. `tables` are those of rotations."""
    kind = found["model_type"]
    usual = transformers.CONFIG_MAPPING[kind]
    for key, setting in _SETTINGS.items():
        if key in own and not isinstance(getattr(usual, setting, None), property):
            found.setdefault(setting, own[key])
    found.setdefault("pad_token_id", None)  # The usual one may lie beyond this vocabulary.
    width = own["embedding_length"] // own["attention.head_count"]
    if (kind, own["block_count"]) in _LARGEST_GEMMAS:
        found["query_pre_attn_scalar"] = width
    if kind in _ROTATING_A_PART and "rope.dimension_count" in own:
        found["partial_rotary_factor"] = own["rope.dimension_count"] / found.get("head_dim", width)
    if scaling := _rope_scaling(own, tables):
        found["rope_scaling"] = scaling
        if first := scaling.get("original_max_position_embeddings"):
            found["original_max_position_embeddings"] = first
    return transformers.AutoConfig.for_model(**found)


def _rope_scaling(own: Mapping[str, Any], tables: Mapping[str, Any]) -> dict[str, Any] | None:
    first = own.get("rope.scaling.original_context_length", own.get("context_length"))
    scaling = {"original_max_position_embeddings": first}
    if "rope_factors_short" in tables:
        scaling |= {f"{x}_factor": tables[f"rope_factors_{x}"].tolist() for x in ("short", "long")}
        attention = own.get("rope.scaling.attn_factor", 1.0)
        return {"rope_type": "longrope", "attention_factor": attention, **scaling}
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor")
    if kind == "none" or not factor:
        return None
    if kind not in ("linear", "yarn"):
        raise UnsupportedError(f"its rotations are scaled by {kind!r}")
    return {"rope_type": kind, "factor": factor, **(scaling if kind == "yarn" else {})}
