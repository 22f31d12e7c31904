"""Small, randomly initialised versions of well-known architectures."""

import pytest
import torch
from torch_cases import as_module, check, tensor

pytestmark = pytest.mark.slow

_STACK = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
_BLOCK = _STACK | {"intermediate_size": 48}
_TEXT = _BLOCK | {"vocab_size": 100}


def text(batch, length):
    ids = (tensor(batch, length).abs() * 20).long() + 2
    mask = torch.ones_like(ids)
    mask[1:, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def images(batch, _):
    return {"pixel_values": tensor(batch, 3, 32, 32)}


def speech(batch, length):
    return {"input_values": tensor(batch, 100 * length)}


ARCHITECTURES = {
    "bert": (text, _TEXT),
    "gpt2": (text, _STACK | {"vocab_size": 100}),
    "llama": (text, _TEXT | {"num_key_value_heads": 2}),
    "vit": (images, _BLOCK | {"image_size": 32, "patch_size": 8}),
    "resnet": (images, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
    "wav2vec2": (
        speech,
        _BLOCK
        | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    transformers = pytest.importorskip("transformers")
    make_inputs, options = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, use_cache=False, **options)
    model = transformers.AutoModel.from_config(config)
    example = make_inputs(2, 7)

    def function(*inputs):
        return model(**dict(zip(example, inputs, strict=True))).last_hidden_state

    check(as_module(function, model), tuple(example.values()), tolerance=1e-4)
