"""Reads a checkpoint, and what it says about text. None of its own Python is ever run."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from safetensors import safe_open
from transformers.utils.hub import cached_file

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.common.files import open_file
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.frontends.torch.exporting import reporting
from tensorsmith.frontends.transformers.timm_resnets import timm_classifier, with_own_backbone

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_ONLY_FOR_TRAINING = ("masked_spec_embed", "num_batches_tracked")
_GENERATING = (transformers.AutoModelForCausalLM, transformers.AutoModelForSpeechSeq2Seq)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Keeps transformers quiet, and makes its errors ours."""
    logs: Any = transformers.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with reporting(ModelError, f"cannot read {what}"):
            yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def find_file(name: str, file: str) -> str | None:
    if path := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
        open_file(path).close()  # So that no output of this job replaces it.
    return path


def read_json(name: str, file: str) -> Any:
    path = find_file(name, file)
    return json.loads(Path(path).read_bytes()) if path else None


def sentence_modules(name: str) -> list[dict[str, Any]]:
    """What sentence-transformers would run, if that is more than the model."""
    modules = read_json(name, "modules.json") or []
    return modules if len(modules) > 1 else []


def load_model(name: str, dtype: str | None = None) -> Any:
    """The model. If it generates, its weights have by default the types that they are stored in."""
    with reading(f"{name} as a model of transformers"):
        folder = Path(str(cached_file(name, "config.json"))).parent
        settings = json.loads((folder / "config.json").read_bytes())
        kind = settings.get("model_type", "timm_wrapper" if "pretrained_cfg" in settings else None)
        if kind not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"transformers does not know the architecture {kind!r} of {name}",
                hint="a checkpoint's own code is never run",
            )
        config, renamed = timm_classifier(settings) or with_own_backbone(
            transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        )
        loader = _loader(name, config)
        if "quantization_config" in settings:
            hint = "compile the original, with --weights"
            raise UnsupportedError(f"{name} is quantised already", hint=hint)
        # The config's type is the one to compute in, and may be narrower than the stored one.
        config.dtype = None
        safely = {"config": config, "trust_remote_code": False, "use_safetensors": True}
        load = partial(loader.from_pretrained, name, key_mapping=renamed, **safely)
        dtype = dtype if loader in _GENERATING else "float32"
        model, found = load(output_loading_info=True, dtype=dtype or "auto")
        stored = {kind for path in folder.glob("model*.safetensors") for kind in _floats(path)}
        if len(stored) > 1 and not dtype:
            model = load(dtype="float32")  # transformers has given all the type of the first.
    missing = sorted(x for x in found["missing_keys"] if not x.endswith(_ONLY_FOR_TRAINING))
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None  # Its output would be random.
    elif missing:
        raise ModelError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]!r}")
    for path in filter(Path.is_file, folder.iterdir()):
        open_file(path).close()
    return model.eval()


def _loader(name: str, config: Any) -> Any:
    """The class that the checkpoint was saved from, or one that finds the likeliest."""
    kind, saved = type(config), getattr(transformers, (config.architectures or [""])[0], None)
    if not (isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel)):
        saved = None
    if sentence_modules(name):
        is_bare = saved and saved.__name__.endswith("Model") and not saved.can_generate()
        return saved if is_bare else transformers.AutoModel
    if saved and not saved.can_generate() and saved.__name__ != "WhisperModel":
        return saved
    if config.model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq
    is_decoder = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    if is_decoder and (saved or kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING):
        return transformers.AutoModelForCausalLM
    if saved or kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        raise UnsupportedError(
            f"{name} is a {config.model_type}, which is no decoder of text, nor Whisper, "
            "and generates from an encoder's result"
        )
    return transformers.AutoModel


def _floats(path: Path) -> set[str]:
    with safe_open(path, "pt") as file:
        kinds = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return kinds & {"F32", "F16", "BF16"}


def load_extractor(name: str) -> Any:
    """What makes a speech model's features."""
    with reading(f"the feature extractor of {name}"):
        return transformers.WhisperFeatureExtractor.from_pretrained(name)


def load_tokenizer(name: str) -> Any:
    with reading(f"the tokenizer of {name}"):
        if not any(find_file(name, file) for file in _TOKENIZERS):
            return None
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def add_text(graph: Graph, name: str, model: Any, tokenizer: Any, **facts: Any) -> None:
    """Give `graph` all that `tensorsmith.text` needs, as docs/reference/formats.md has it."""
    usual = model.generation_config
    if tokenizer is not None:
        with reading(f"the tokenizer of {name}"):
            stored = zlib.compress(tokenizer.backend_tokenizer.to_str().encode())
        graph.siblings.append(holder := Graph())
        holder.name = "tokenizer"
        holder.output("compressed", np.frombuffer(stored, np.uint8))
    template = getattr(tokenizer, "chat_template", None)
    ends = usual.eos_token_id, getattr(tokenizer, "eos_token_id", None), *facts.pop("ends", ())
    sampling = {key: getattr(usual, key, None) for key in _SAMPLING}
    facts |= {
        "name": Path(name).resolve().name if Path(name).is_dir() else name,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": getattr(tokenizer, "special_tokens_map", {}),
        "stop_tokens": sorted({int(n) for end in ends if end is not None for n in np.ravel(end)}),
        "sampling": {key: value for key, value in sampling.items() if value is not None},
    }
    graph.metadata["text"] = json.dumps(facts)
