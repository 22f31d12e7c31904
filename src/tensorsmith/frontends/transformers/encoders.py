"""Turns a model that answers in one pass, such as a text encoder, a classifier or a detector, into
a function from what its preprocessor gives to what its `forward` does."""

from __future__ import annotations

import inspect
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch.export import Dim

from tensorsmith.common.errors import ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.compiler.ir.sizes import format_shape
from tensorsmith.frontends.plugins import Plugins
from tensorsmith.frontends.torch.from_torch import import_torch
from tensorsmith.frontends.transformers.checkpoint import (
    load_tokenizer,
    read_json,
    reading,
    sentence_modules,
)
from tensorsmith.frontends.transformers.sentence_modules import SentenceEmbedding

_TEXT = ("input_ids", "token_type_ids", "attention_mask")


class _Input(NamedTuple):
    """`shape` has names for open sizes, and `traced` the numbers that stand for them."""

    shape: Sequence[int | str]
    traced: Sequence[int]
    dtype: torch.dtype


def give_tensors(name: str, model: Any) -> None:
    """Make `model` give only tensors, by name, and any sentence embedding among them."""
    model.config.use_cache, model.config.return_dict = False, True
    with reading(f"the sentence-transformers modules of {name}"):
        modules = sentence_modules(name)
        model.sentence = SentenceEmbedding(name, modules).eval() if modules else None

    def tensors(model: Any, _: Any, inputs: Any, found: Any) -> dict[str, torch.Tensor]:
        results = {key: x for key, x in found.items() if isinstance(x, torch.Tensor)}
        if model.sentence:
            states, mask = results["last_hidden_state"], inputs["attention_mask"]
            results["sentence_embedding"] = model.sentence(states, mask)
        return results

    model.register_forward_hook(tensors, with_kwargs=True)


def import_encoder(
    name: str, model: Any, shapes: Mapping[str, Sequence[int | str]], constants: Mapping[str, Any]
) -> Graph:
    given = {**shapes, **{key: np.shape(x) for key, x in constants.items()}}
    inputs = _reshaped(_inputs(name, model), given)
    examples = {key: torch.ones(tuple(x.traced), dtype=x.dtype) for key, x in inputs.items()}
    open_sizes = {
        key: [Dim.AUTO if isinstance(size, str) else Dim.STATIC for size in x.shape]
        for key, x in inputs.items()
    }
    give_tensors(name, model)
    shapes = {**shapes, **{key: x.shape for key, x in inputs.items()}}
    with torch.no_grad():
        graph = import_torch(model, shapes, constants, examples, open_sizes, Plugins(None))
    if "logits" in graph.outputs and (labels := _labels(model.config)):
        graph.labels["logits"] = labels
    return graph


def _labels(config: Any) -> list[str] | None:
    labels = [config.id2label.get(at, "") for at in range(max(config.id2label, default=-1) + 1)]
    return None if all(x.startswith("LABEL_") for x in labels) else labels


def _inputs(name: str, model: Any) -> dict[str, _Input]:
    taken, inputs = inspect.signature(model.forward).parameters, dict[str, _Input]()
    if "input_ids" in taken:
        has_types = getattr(model.config, "type_vocab_size", 0) > 1
        usual = [key for key in _TEXT if has_types or key != "token_type_ids"]
        keys = getattr(load_tokenizer(name), "model_input_names", usual)
        inputs |= dict.fromkeys(keys, _Input(("batch", "length"), (2, 7), torch.int64))
    if "pixel_values" in taken or model.main_input_name != "input_ids":
        # CLIP compares any number of texts with any number of images.
        inputs |= _signals(name, model, taken, "images" if inputs else "batch")
    return {key: inputs[key] for key in taken if key in inputs}


def _signals(name: str, model: Any, taken: Container[str], batch: str) -> dict[str, _Input]:
    """The sizes of an image or a recording are open where two of them are prepared differently."""
    is_image = "pixel_values" in taken
    with reading(f"the preprocessor of {name}"):
        samples = _prepared(name, is_image) or (is_image and _usual_images(model.config))
    if not samples:
        raise ModelError("it has no preprocessor_config.json, to describe its input")
    signals = {}
    for key in filter(taken.__contains__, samples[0]):
        first, second = (torch.as_tensor(sample[key])[0] for sample in samples)
        names = ["length"] * first.ndim
        if is_image:
            names[-2:] = "height", "width"
        sizes = zip(first.shape, second.shape, names, strict=False)
        shape = [a if a == b else open_name for a, b, open_name in sizes]
        dtype = torch.float32 if first.is_floating_point() else torch.int64
        signals[key] = _Input((batch, *shape), (2, *first.shape), dtype)
    if not signals:
        raise UnsupportedError("its preprocessor gives none of its inputs")
    return signals


def _prepared(name: str, is_image: bool) -> list[Any]:
    if not any(read_json(name, f"{x}_config.json") for x in ("preprocessor", "processor")):
        return []
    if is_image:
        prepare = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        images = (Image.new("RGB", size) for size in ((331, 257), (229, 389)))
        return [prepare(image, return_tensors="np") for image in images]
    extract = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    rate = extract.sampling_rate
    sounds = (np.ones(rate * seconds, np.float32) for seconds in (1, 2))
    return [extract(sound, sampling_rate=rate, return_tensors="np") for sound in sounds]


def _usual_images(config: Any) -> list[Any]:
    """What a preprocessor would give, by the model's own settings."""
    config = getattr(config, "vision_config", config)
    channels, size = getattr(config, "num_channels", 3), getattr(config, "image_size", None)
    sizes = [np.broadcast_to(size, 2)] * 2 if size else [(257, 331), (389, 229)]
    return [
        {"pixel_values": np.ones((1, channels, *x)), "pixel_mask": np.ones((1, *x), int)}
        for x in sizes
    ]


def _reshaped(inputs: dict[str, _Input], given: Mapping[str, Any]) -> dict[str, _Input]:
    """What the user says of one input's open size holds for the others too."""
    said = {
        old: new
        for key, shape in given.items()
        if key in inputs
        for old, new in zip(inputs[key].shape, shape, strict=False)
        if isinstance(old, str)
    }
    reshaped = {}
    for key, (usual, traced, dtype) in inputs.items():
        shape = given.get(key) or [said.get(size, size) for size in usual]  # type: ignore[arg-type]
        if len(shape) != len(usual):
            shown = f"{format_shape(usual)}, and cannot be {format_shape(shape)}"
            raise ShapeError(f"the input {key!r} is {shown}")
        numbers = [n if isinstance(x, str) else x for x, n in zip(shape, traced, strict=True)]
        reshaped[key] = _Input(shape, numbers, dtype)
    return reshaped
