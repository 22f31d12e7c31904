"""Encoders, classifiers and image models give what transformers does, at any batch and length."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from skimage.data import astronaut
from support import assert_close
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith.cli.main import app
from tensorsmith.frontends.transformers.checkpoint import load_model
from tensorsmith.frontends.transformers.encoders import _inputs, _reshaped
from tensorsmith.frontends.transformers.sentence_modules import SentenceEmbedding

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}
TEXT = {"vocab_size": 99, "max_position_embeddings": 80, **SIZES}


def saved(folder, kind, **settings):
    torch.manual_seed(0)
    (model := kind(kind.config_class(**settings)).eval()).save_pretrained(folder)
    return model


def write_modules(folder, **modules):
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for kind, settings in modules.items():
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": kind})
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(listed))
    return listed


def invoke(*words):
    return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)


def shown(parameters):
    return ", ".join(map(str, parameters))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """It lacks the pooler's weights, as many do."""
    model = saved(folder := tmp_path_factory.mktemp("bert"), transformers.BertForMaskedLM, **TEXT)
    dense = {"in_features": 32, "out_features": 8, "bias": False}
    write_modules(folder, Pooling={"pooling_mode_mean_tokens": True}, Dense=dense, Normalize={})
    save_file({"linear.weight": (weight := torch.randn(8, 32))}, folder / "Dense/model.safetensors")
    ts.compile(folder).export_library(library := folder.with_suffix(".so"))
    return folder, library, model.bert, weight


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (3, 80)])
@torch.no_grad()
def test_a_sentence_embedding(embedder, shape):
    _, library, model, weight = embedder
    inputs = {"input_ids": torch.randint(99, shape), "token_type_ids": torch.randint(2, shape)}
    inputs["attention_mask"] = mask = torch.ones(shape, dtype=torch.int64)
    mask[1:, 5:] = 0
    states = model(**inputs).last_hidden_state
    means = torch.stack([row[seen == 1].mean(0) for row, seen in zip(states, mask, strict=True)])
    found = ts.load_module(library).run({name: x.numpy() for name, x in inputs.items()})
    assert [*found] == ["last_hidden_state", "sentence_embedding"]
    assert_close(found["last_hidden_state"], states.numpy(), 1e-4)
    wanted = torch.nn.functional.normalize((means @ weight.T).tanh())
    assert_close(found["sentence_embedding"], wanted.numpy(), 1e-4)


def test_more_tokens_than_positions_are_an_error(embedder):
    with pytest.raises(ts.Error, match="80"):
        ts.load_module(embedder[1])(*[np.ones((1, 81), "int64")] * 3)


def test_check_tells_checkpoints_apart(embedder, tmp_path):
    assert "ok: agrees with transformers" in invoke("check", *embedder[:2]).stdout
    saved(tmp_path, transformers.BertForMaskedLM, **TEXT, hidden_act="relu")
    write_modules(tmp_path, Pooling={})
    assert "MISMATCH" in invoke("check", tmp_path, embedder[1]).stdout


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"pooling_mode": "cls"}, [1]),
        ({"pooling_mode": "lasttoken"}, [7]),
        ({"pooling_mode": ["weightedmean", "mean_sqrt_len_tokens"]}, [5, 12 / 3**0.5]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, [7, 4]),
    ],
)
def test_pooling_passes_over_padding_on_either_side(settings, wanted, tmp_path):
    pool = SentenceEmbedding(str(tmp_path), write_modules(tmp_path, Pooling=settings))
    states = torch.tensor([[1.0, 4, 7, 9], [9, 1, 4, 7]])
    np.testing.assert_allclose(pool(states[..., None], states < 9), [wanted] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"Pooling": {}, "LSTM": {}}, "models.LSTM"),
        ({"Pooling": {}, "Dense": {"activation_function": "own.Code"}}, "own activation, own.Code"),
        ({"Pooling": {}, "LayerNorm": {"dimension": 32}}, "lacks LayerNorm/model.safetensors"),
    ],
)
def test_other_modules_are_refused(modules, message, tmp_path):
    saved(tmp_path, transformers.BertModel, **TEXT)
    write_modules(tmp_path, **modules)
    with pytest.raises(ts.Error, match=message):
        ts.compile(tmp_path)


def test_inputs_follow_the_preprocessor_and_then_the_user(tmp_path):
    def shapes(**given):
        inputs = _reshaped(_inputs(str(tmp_path), load_model(str(tmp_path))), given)
        return {name: tuple(x.shape) for name, x in inputs.items()}

    saved(tmp_path, transformers.RobertaModel, **TEXT, type_vocab_size=1)
    assert shapes(input_ids=["n", 16]) == dict.fromkeys(("input_ids", "attention_mask"), ("n", 16))
    with pytest.raises(ts.Error, match=r"is \(batch, length\), and cannot be \(4,\)"):
        shapes(input_ids=[4])
    saved(tmp_path, transformers.Dinov2Model, **SIZES, image_size=56)
    assert shapes() == {"pixel_values": ("batch", 3, 56, 56)}
    transformers.BitImageProcessorPil(crop_size=28).save_pretrained(tmp_path)
    assert shapes() == {"pixel_values": ("batch", 3, 28, 28)}
    transformers.BitImageProcessorPil(do_center_crop=False).save_pretrained(tmp_path)
    assert shapes() == {"pixel_values": ("batch", 3, "height", "width")}


def test_an_image_classifier_has_its_labels(tmp_path):
    settings = {"image_size": 16, "patch_size": 8, "id2label": {0: "cat", 1: "dog"}}
    model = saved(tmp_path, transformers.ViTForImageClassification, **SIZES, **settings)
    main, images = ts.compile(tmp_path)["main"], torch.randn(3, 3, 16, 16)
    assert shown(main.inputs) == "pixel_values: float32[batch, 3, 16, 16]"
    assert [(p.name, p.labels) for p in main.outputs] == [("logits", ("cat", "dog"))]
    assert_close(main(images.numpy()), model(images).logits.detach().numpy(), 1e-4)


@pytest.mark.slow
def test_bench_takes_a_folder(tmp_path):
    saved(tmp_path, transformers.DistilBertForSequenceClassification, **TEXT)
    assert "median" in invoke("bench", tmp_path, "--shape=input_ids=1,8", "--seconds=0").stdout


@pytest.mark.slow
def test_a_detector_takes_images_of_any_size(tmp_path):
    backbone = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    sizes = {"d_model": 32, "num_queries": 5, "backbone_config": backbone, "init_std": 0.2}
    for part in "encoder", "decoder":
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 32}
    model = saved(tmp_path, transformers.DetrForObjectDetection, **sizes)
    module = ts.compile(tmp_path)
    for batch, *size in (1, 40, 33), (2, 21, 64):
        images, mask = torch.randn(batch, 3, *size), torch.ones(batch, *size, dtype=torch.int64)
        mask[1:, :, 40:] = 0
        found = module.run({"pixel_values": images.numpy(), "pixel_mask": mask.numpy()})
        for name, wanted in model(images, mask).items():
            assert_close(found[name], wanted.detach().numpy(), 1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_a_published_detector_reads_its_backbone_without_timm():
    """Any weight out of place would hide her."""
    model = load_model(name := "facebook/detr-resnet-50")
    prepare = transformers.AutoImageProcessor.from_pretrained(name)
    inputs = prepare(astronaut(), size={"height": 256, "width": 256}, return_tensors="pt")
    chances = model(**inputs).logits[0].softmax(-1).amax(0)
    assert chances[model.config.label2id["person"]] > 0.9
