"""GGUF files give the logits of the checkpoints that they were made from, and stay packed."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from checkpoints import checkpoint, expected_logits
from gguf_files import Type, in_type, write_gguf
from text.tiny import END, TEMPLATE, VOCABULARY, byte_tokenizer
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith import text
from tensorsmith.cli.main import app
from tensorsmith.frontends.transformers.gguf_blocks import is_kept, planes
from tensorsmith.frontends.transformers.gguf_file import GgufFile

TOKENS = np.arange(3, 70)
WINDOW = {"head_dim": 32, "sliding_window": 20}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ARCHITECTURES = {
    "falcon": {"num_key_value_heads": 1},
    "gemma2": {"attn_logit_softcapping": 0.5, **WINDOW},
    "gemma3_text": {"num_hidden_layers": 6, **WINDOW},
    "gpt2": {"n_inner": 96},
    "nemotron": {},
    "phi3": {"partial_rotary_factor": 0.5},
    "qwen2": {},
    "qwen2_moe": {"shared_expert_intermediate_size": 96, **EXPERTS},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 16, "norm_topk_prob": True, **EXPERTS},
    "stablelm": {"rope_theta": 500.0},
    "starcoder2": {"rope_theta": 500.0},
}
# Each has a matrix of its own, of 256 x 256 weights, and may take so many bits for each.
TYPES = {
    "token_embd": ("Q4_0", 4.5),
    "attn_q": ("Q8_0", 8.5),
    "attn_k": ("Q4_K", 6),
    "attn_v": ("Q6_K", 8),
    "attn_output": ("Q5_0", 6.5),
    "ffn_gate": ("Q5_K", 8),
    "ffn_up": ("Q2_K", 8),
    "ffn_down": ("BF16", 16),
}


def tiny_file(folder, architecture="llama", change=None, tables=None, **settings):
    model = checkpoint(folder, architecture, **settings)
    path = write_gguf(folder / "m.gguf", model, lambda _: "F32", None, change, **tables or {})
    return path, model


def assert_reads_alike(path, model):
    found, _ = GgufFile(str(path)).model(rounds=False)
    wanted = expected_logits(model, TOKENS)
    np.testing.assert_allclose(expected_logits(found, TOKENS), wanted, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file of many types with a tokenizer, and its library."""
    folder, tokenizer = tmp_path_factory.mktemp("gguf"), byte_tokenizer()
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "tie_word_embeddings": True}

    def for_chat(writer):
        writer.add_token_merges(["a b"])
        writer.add_chat_template(TEMPLATE)
        writer.add_eos_token_id(0)

    tokenizer.add_tokens(["ab"])
    model = checkpoint(folder, **sizes)
    path = write_gguf(
        folder / "tiny.gguf", model, lambda key: TYPES[key.split(".")[-2]][0], tokenizer, for_chat
    )
    ts.compile(path).export_library(library := folder / "tiny.so")
    return path, library


def test_it_passes_check(mixed):
    result = CliRunner().invoke(app, ["check", *map(str, mixed)], catch_exceptions=False)
    assert "ok: agrees with transformers at a tolerance of 0.0001" in result.stdout


def test_weights_stay_packed(mixed):
    # The embedding's last panel is filled up, and the norms are floats.
    most = sum(bits for _, bits in TYPES.values()) * 256 * 256 / 8 + 16_000
    assert ts.load_module(mixed[1])._image.description["weight_bytes"] < most


def test_it_chats(mixed):
    model, messages = text.load(mixed[1]), [{"role": "user", "content": "Hi"}]
    assert (model.name, model._about["stop_tokens"]) == ("tiny", [0, END])
    prompt = model.encode(messages)
    assert prompt == [256, *b"user\nHi", END, 256, *b"assistant\n"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        mixed[0].parent, gguf_file="tiny.gguf"
    )
    wanted = theirs.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0]
    list(reply := model.generate(messages, max_tokens=6, temperature=0))
    assert prompt + reply.tokens == wanted.tolist()


@pytest.mark.parametrize(
    "name",
    [
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "TQ2_0",
        "IQ4_NL",
        "IQ4_XS",
        "IQ2_S",
    ],
)
def test_a_type_keeps_its_values_or_has_8_bits(name):
    weights = np.random.default_rng(0).standard_normal((8, 512), np.float32)
    weights[:2] = [[0], [3]]
    data = in_type(weights, kind := Type[name])
    levels, scales, *zeros = planes(SimpleNamespace(tensor_type=kind, data=data))
    blocks, wanted = levels.reshape(8, scales.shape[1], -1), gguf.dequantize(data, kind)
    found = (blocks - (zeros[0][..., None] if zeros else 0)) * scales[..., None]
    error = 1 / 254 if not is_kept(kind) else 2e-7 if zeros else 0
    assert levels.itemsize == 1
    assert np.abs(found.reshape(8, -1) - wanted).max() <= error * np.abs(wanted).max()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture(architecture, tmp_path):
    assert_reads_alike(*tiny_file(tmp_path, architecture, **ARCHITECTURES[architecture]))


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3", "longrope"])
def test_scaled_rotations(kind, tmp_path):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    first, tables = {"original_max_position_embeddings": 128}, {}
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        turns = 128 * 1e4 ** -(np.arange(8) / 8) / (2 * np.pi)
        kept = ((turns - 1) / 3).clip(0, 1)
        tables["rope_freqs"] = 1 / ((1 - kept) / 4 + kept)
    elif kind == "longrope":
        tables = {"rope_factors_short": [1.5] * 8, "rope_factors_long": [3.0] * 8}
        rope |= {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8, "attention_factor": 1.25}

    def scale(writer):
        writer.add_rope_scaling_orig_ctx_len(128)
        writer.add_rope_scaling_attn_factors(1.25)
        if not tables:
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(4.0)

    settings = {"rope_parameters": rope | (first if kind != "linear" else {}), **first}
    architecture = "phi3" if kind == "longrope" else "llama"
    assert_reads_alike(*tiny_file(tmp_path, architecture, scale, tables, **settings))


@pytest.mark.slow
def test_experts_stay_packed_with_rounded_activations(tmp_path):
    settings = ARCHITECTURES["qwen3_moe"] | {"num_experts_per_tok": 6, "num_hidden_layers": 1}
    model = checkpoint(tmp_path, "qwen3_moe", **settings)
    path = write_gguf(tmp_path / "m.gguf", model, lambda _: "Q4_0")
    module = ts.compile(path, weights="q8")
    assert module._image.description["weight_bytes"] < 0.85 * model.num_parameters()
    wanted = expected_logits(GgufFile(str(path)).widened(), TOKENS)[-1]
    np.testing.assert_allclose(text.Model(module).session().feed(TOKENS), wanted, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "the architecture 'mamba'"),
        (lambda w: w.add_uint16("split.count", 3), "one of 3 parts"),
        (lambda w: w.add_block_count(1 << 30), "weights for 2 of 1073741824 layers"),
        (lambda w: w.add_feed_forward_length(1 << 30), r"is \[96, 64\], but its settings ask"),
        (lambda w: w.tensors[0].pop("output_norm.weight"), "lacks the weight 'model.norm.weight'"),
        (lambda w: w.add_tensor("blk.0.attn_q.bias", np.ones(64, "f")), "no place for its weight"),
    ],
)
def test_what_does_not_fit_is_refused(change, message, tmp_path):
    with pytest.raises(ts.Error, match=f"m.gguf.*{message}"):
        ts.compile(tiny_file(tmp_path, change=change)[0])


def test_a_damaged_file_gets_an_error(tmp_path):
    whole = write_gguf(
        path := tmp_path / "m.gguf", checkpoint(tmp_path), lambda _: "Q8_0"
    ).read_bytes()
    header = gguf.GGUFReader(path).data_offset
    cases = {
        b"<html>": "is not a GGUF file",
        **dict.fromkeys((whole[:10], whole[:400], whole[:-100]), "is cut short or damaged"),
        whole[:header] + b"\xff\xff" + whole[header + 2 :]: "scales that are not finite",
    }
    for data, message in cases.items():
        path.write_bytes(data)
        with pytest.raises(ts.Error, match=message):
            ts.compile(path)
    random, refused = np.random.default_rng(0), 0
    for at in random.integers(4, header, 30):
        (path := tmp_path / f"{at}.gguf").write_bytes(
            whole[:at] + random.bytes(1) + whole[at + 1 :]
        )
        try:
            GgufFile(str(path)).model(rounds=False)
        except ts.Error:
            refused += 1
    assert refused > 20
