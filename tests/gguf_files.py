"""GGUF files of checkpoints, written with the gguf package as llama.cpp's converter does."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

_NAMES = {"gemma3_text": "gemma3", "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"}
# The first setting that a config has gives the key its value.
_KEYS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size n_inner",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "key_length": "head_dim",
    "layer_norm_rms_eps": "rms_norm_eps norm_eps",
    "layer_norm_eps": "layer_norm_epsilon layer_norm_eps norm_epsilon",
    "sliding_window": "sliding_window",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "vocab_size": "vocab_size",
}
# Where the types that gguf cannot round to have their scales in float16.
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def in_type(weights, kind):
    """Rounded by gguf where it can, and else seeded blocks of about the same size."""
    try:
        return gguf.quantize(weights, kind)
    except NotImplementedError:
        size, length = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (weights.size // size, length), np.uint8)
    halves, places = blocks.view(np.float16), np.array(_SCALES_AT.get(kind.name, (0,))) // 2
    halves[:, places] = 1
    halves[:, places] = weights.std() / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*weights.shape[:-1], -1)


def write_gguf(path, model, kind_of, tokenizer=None, change=None, **more_tensors):
    """`kind_of` names the type of each matrix. `change` gets the writer before it writes."""
    config = model.config
    name = _NAMES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, name)
    for key, settings in _KEYS.items():
        if value := next(filter(None, (getattr(config, x, None) for x in settings.split())), None):
            getattr(writer, f"add_{key}")(value)
    if rope := getattr(config, "rope_parameters", None):
        rope = rope.get("full_attention", rope)
        width = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        writer.add_rope_freq_base(rope["rope_theta"])
        writer.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))
    if tokenizer:
        _add_tokenizer(writer, tokenizer, config.vocab_size)
    (architecture,) = (key for key, x in gguf.MODEL_ARCH_NAMES.items() if x == name)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, tensor in _as_llama_cpp_has_them(model):
        key, weights = names.get_name(key, (".weight", ".bias")), tensor.detach().numpy()
        is_matrix = weights.ndim > 1 and "gate_inp" not in key and "position" not in key
        kind = Type[kind_of(key)] if is_matrix else Type.F32
        writer.add_tensor(key, in_type(np.ascontiguousarray(weights), kind), raw_dtype=kind)
    for key, table in more_tensors.items():
        writer.add_tensor(f"{key}.weight", np.float32(table))
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _as_llama_cpp_has_them(model):
    kind = model.config.model_type
    for name, x in model.named_parameters():
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            x = x.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif kind.startswith(("gemma", "nemotron")) and name.endswith("norm.weight"):
            x = x + 1
        elif kind == "gpt2" and ".c_" in name and x.ndim == 2:
            x = x.T
        elif "shared_expert_gate" in name:
            x = x[0]
        if name.endswith("experts.gate_up_proj"):
            halves = (name.replace("gate_up", part) + ".weight" for part in ("gate", "up"))
            yield from zip(halves, torch.chunk(x, 2, 1), strict=True)
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), x


def _add_tokenizer(writer, tokenizer, count):
    """One of byte pairs, from the tokenizers package."""
    added = tokenizer.get_added_tokens_decoder()
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([tokenizer.id_to_token(at) or f"[PAD{at}]" for at in range(count)])
    writer.add_token_types([gguf.TokenType.CONTROL if at in added else 1 for at in range(count)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
