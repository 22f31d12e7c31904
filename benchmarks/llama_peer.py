"""llama.cpp as a peer: its files, and its C interface in the form of one of our sessions."""

import sys
from pathlib import Path

import llama_cpp
import numpy as np

FORMATS = {"q8": "Q8_0", "q4": "Q4_0"}
_ERROR = 4


@llama_cpp.llama_log_callback
def _log(level: int, message: bytes, _: object) -> None:
    if level == _ERROR:
        sys.stderr.write(message.decode())


llama_cpp.llama_log_set(_log, None)
llama_cpp.llama_backend_init()


def features() -> str:
    """The instructions that it was built for."""
    return llama_cpp.llama_print_system_info().decode().replace(" = 1 |", "").strip()


def write_f16(checkpoint: Path, path: Path) -> None:
    """As llama.cpp's converter would, which its Python package leaves out."""
    import gguf
    from safetensors import safe_open
    from transformers import AutoConfig, AutoTokenizer
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    config = AutoConfig.from_pretrained(checkpoint)
    if config.model_type != "llama" or LlamaRotaryEmbedding(config).attention_scaling != 1:
        raise SystemExit(f"{checkpoint}: only Llama, with unscaled attention, is converted")
    width, base = config.head_dim, config.rope_parameters["rope_theta"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(base)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    # It is only fed ids. The vocabulary is there for the file's size, since our file holds one.
    writer.add_tokenizer_model("none")
    writer.add_token_list(sorted(AutoTokenizer.from_pretrained(checkpoint).get_vocab()))
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)
    if config.rope_parameters["rope_type"] != "default":
        unscaled = base ** -(np.arange(0, width, 2) / width)
        factors = unscaled / LlamaRotaryEmbedding(config).inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for file in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                if name.endswith("inv_freq") or ("lm_head" in name and config.tie_word_embeddings):
                    continue
                tensor = tensors.get_tensor(name)
                if "q_proj" in name or "k_proj" in name:
                    # It rotates neighbours, where transformers rotates a head's two halves.
                    tensor = tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
                tensor = tensor.half() if tensor.ndim > 1 else tensor.float()
                writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(f16: Path, weights: str, path: Path) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{FORMATS[weights]}")
    if llama_cpp.llama_model_quantize(bytes(f16), bytes(path), settings):
        raise RuntimeError(f"llama.cpp could not round {f16}")


class Session:
    def __init__(self, path: str, threads: int, context: int, flash: bool) -> None:
        loading = llama_cpp.llama_model_default_params()
        loading.use_extra_bufts = True  # Repack the weights for this processor.
        if not (model := llama_cpp.llama_model_load_from_file(path.encode(), loading)):
            raise RuntimeError(f"llama.cpp could not load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.flash_attn_type = context, int(flash)
        settings.n_threads = settings.n_threads_batch = threads
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._shape = (llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model)),)

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def feed(self, ids: list[int]) -> np.ndarray:
        """A view of the logits after the last token, which are the only ones computed."""
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), self._shape)
