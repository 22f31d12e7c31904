"""Decoders give transformers' logits, however their tokens are cut into calls."""

import json
import re
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import checkpoint, expected_logits

import tensorsmith as ts
from tensorsmith import text
from tensorsmith.frontends.transformers.checkpoint import load_model

TOKENS = np.random.default_rng(0).integers(3, 211, 150)
WINDOW = {"sliding_window": 20}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
FACTORS = {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
ARCHITECTURES = {
    "gpt2": {},
    "qwen2": {},
    "qwen3": {"head_dim": 24, "num_attention_heads": 7, "num_key_value_heads": 1},
    "mistral": WINDOW,
    "phi3": {
        "original_max_position_embeddings": 256,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **FACTORS},
    },
    "gemma2": {"head_dim": 80, "attn_logit_softcapping": 0.5, **MIXED},
    "gemma3_text": {"head_dim": 32, "hidden_size": 80, "dtype": torch.bfloat16, **MIXED},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"head_dim": 16, **EXPERTS},
}


class Cache:
    """Calls a decoder's function, with pages that start as NaN."""

    def __init__(self, module, capacity=8):
        self.main = main = module["main"]
        self.arrays = [np.full((capacity, *p.shape[1:]), np.nan, p.dtype) for p in main.inputs[3:]]

    def __call__(self, tokens, starts, pages):
        logits = np.empty((len(tokens), self.main.outputs[0].shape[1]), "float32")
        self.main(*map(np.array, (tokens, starts, pages)), *self.arrays, logits, *self.arrays)
        return logits


def assert_decodes(module, model, tolerance=1e-3):
    """A prompt, single tokens over the end of a page, and a second prompt."""
    wanted, step, start = expected_logits(model, TOKENS), Cache(module), 0
    for stop in (59, *range(60, 68), 150):
        (found,) = step([TOKENS[start:stop]], [start], [[5, 0, 3]])
        np.testing.assert_allclose(found, wanted[stop - 1], atol=tolerance, rtol=0)
        start = stop


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = checkpoint(folder, dtype=torch.bfloat16, tie_word_embeddings=True)
    return ts.compile(folder), model


def test_llama(llama):
    module, model = llama
    assert_decodes(module, model)
    # Tied and narrow, as in the checkpoint. Panels are filled up, and tiny matrices stay wide.
    assert module._image.description["weight_bytes"] < 2.6 * model.num_parameters()


def test_only_the_last_token_goes_through_the_last_layer(llama):
    rows = re.findall(r"\[batch, (\w+), \d+\] = packed_matmul", llama[0].get_source("graph"))
    # The first layer has seven products, and the second its keys and values.
    assert Counter(rows) == {"length": 9, "1": 6}


def test_a_row_gets_what_it_would_alone(llama):
    alone, together = Cache(llama[0]), Cache(llama[0])
    for cache in (alone, together):
        cache([TOKENS[:70]], [0], [[0, 1]])
        cache([TOKENS[70:75]], [0], [[2]])
    wanted = [alone([[7]], [70], [[0, 1]]), alone([[9]], [5], [[2]])]
    found = together([[7], [9]], [70, 5], [[0, 1], [2, -1]])
    np.testing.assert_array_equal(found, np.concatenate(wanted))
    np.testing.assert_array_equal(alone([[*TOKENS[:70], 7]], [0], [[3, 4]]), wanted[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (([[211]], [0], [[0]]), "211"),
        (([[1]], [0], [[8]]), "8 pages, and no page 8"),
        (([[1, 1]], [63], [[0]]), "hold 64 positions, and not 2 from 63 on"),
        (([[1]], [-1], [[0]]), "from -1 on"),
    ],
)
def test_what_lies_outside_is_an_error(llama, call, message):
    with pytest.raises(IndexError, match=message):
        Cache(llama[0])(*call)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture(architecture, tmp_path):
    model = checkpoint(tmp_path, architecture, **ARCHITECTURES[architecture])
    assert_decodes(ts.compile(tmp_path), model)


@pytest.mark.slow
def test_rounded_experts_stay_packed(tmp_path):
    model = checkpoint(tmp_path, "mixtral", num_local_experts=4, num_experts_per_tok=4)
    module = ts.compile(tmp_path, weights="q8")
    assert_decodes(module, model, tolerance=0.3)
    assert module._image.description["weight_bytes"] < 1.3 * model.num_parameters()


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("gpt_oss", {"head_dim": 16, "num_local_experts": 4}, "s_aux"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv1d"),
        ("bloom", {}, ""),
    ],
)
@pytest.mark.slow
def test_other_ways_to_relate_tokens_are_refused(architecture, settings, reason, tmp_path):
    checkpoint(tmp_path, architecture, **settings)
    with pytest.raises(ts.Error, match=f"(?s)the architecture '{architecture}'.*{reason}"):
        ts.compile(tmp_path)


def test_a_checkpoint_of_mixed_types_is_not_rounded(tmp_path):
    checkpoint(tmp_path, dtype=torch.bfloat16)
    weights = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    weights["model.norm.weight"] = exact = torch.rand(64)
    safetensors.torch.save_file({name: x.clone() for name, x in weights.items()}, file)
    assert torch.equal(load_model(str(tmp_path)).model.norm.weight.float(), exact)


def test_bad_checkpoints_are_refused(tmp_path):
    checkpoint(tmp_path)
    weights = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    safetensors.torch.save_file({name: x.clone() for name, x in weights.items()}, file)
    with pytest.raises(ts.Error, match=r"lacks 1 of its weights, such as 'model\.norm\.weight'"):
        ts.compile(tmp_path)
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(ts.Error, match="is a t5, which is no decoder"):
        ts.compile(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(own))
    with pytest.raises(ts.Error, match="does not know the architecture 'mine'"):
        ts.compile(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_published_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_decodes(module := ts.compile(name), model)
    assert module._image.description["weight_bytes"] < 2.02 * model.num_parameters()
    prompt = (ours := text.Model(module)).encode("Once upon a time")
    wanted = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0]
    reply = ours.generate(prompt, max_tokens=12, temperature=0)
    assert "".join(reply) == ours.decode(wanted[len(prompt) :].tolist())
