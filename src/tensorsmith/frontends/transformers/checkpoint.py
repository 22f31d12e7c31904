"""Reads a checkpoint, and what it says about text. None of its own Python is ever run."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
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

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


@contextmanager
def _quietly() -> Iterator[None]:
    logs: Any = transformers.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def load_model(name: str) -> Any:
    """The model, with its weights in the types in which they are stored."""
    with _quietly(), reporting(ModelError, f"cannot read {name} as a language model"):
        folder = Path(str(cached_file(name, "config.json"))).parent
        settings = json.loads((folder / "config.json").read_bytes())
        kind = settings.get("model_type")
        if kind not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"transformers does not know the architecture {kind!r} of {name}",
                hint="a checkpoint's own code is never run",
            )
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loader: Any = transformers.AutoModelForCausalLM
        if kind == "whisper":
            loader = transformers.AutoModelForSpeechSeq2Seq
        elif (
            config.is_encoder_decoder
            or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            raise UnsupportedError(f"{name} is a {kind}, which is no decoder of text, nor Whisper")
        if "quantization_config" in settings:
            hint = "compile the original, with --weights"
            raise UnsupportedError(f"{name} is quantised already", hint=hint)
        # The config's type is the one to compute in, and may be narrower than the stored one.
        config.dtype = None
        safely = {"config": config, "trust_remote_code": False, "use_safetensors": True}
        model, found = loader.from_pretrained(name, output_loading_info=True, **safely)
        if len({kind for path in folder.glob("model*.safetensors") for kind in _floats(path)}) > 1:
            # transformers has given all the type of the first.
            model = loader.from_pretrained(name, dtype="float32", **safely)
    if missing := sorted(found["missing_keys"]):
        raise ModelError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]!r}")
    for path in filter(Path.is_file, folder.iterdir()):
        open_file(path).close()  # So that no output of this job replaces it.
    return model.eval()


def _floats(path: Path) -> set[str]:
    with safe_open(path, "pt") as file:
        kinds = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return kinds & {"F32", "F16", "BF16"}


def load_extractor(name: str) -> Any:
    """What makes a speech model's features."""
    with _quietly(), reporting(ModelError, f"cannot read the feature extractor of {name}"):
        return transformers.WhisperFeatureExtractor.from_pretrained(name)


def add_text(graph: Graph, name: str, model: Any, **facts: Any) -> None:
    """Give `graph` all that `tensorsmith.text` needs, as docs/reference/formats.md has it."""
    usual, tokenizer = model.generation_config, None
    optional = {"_raise_exceptions_for_missing_entries": False}
    with _quietly(), reporting(ModelError, f"cannot read the tokenizer of {name}"):
        if any(cached_file(name, file, **optional) for file in _TOKENIZERS):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            stored = zlib.compress(tokenizer.backend_tokenizer.to_str().encode())
            graph.siblings.append(holder := Graph())
            holder.name = "tokenizer"
            holder.output("compressed", np.frombuffer(stored, np.uint8))
    template = getattr(tokenizer, "chat_template", None)
    ends = usual.eos_token_id, getattr(tokenizer, "eos_token_id", None)
    sampling = {key: getattr(usual, key, None) for key in _SAMPLING}
    facts |= {
        "name": Path(name).resolve().name if Path(name).is_dir() else name,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": getattr(tokenizer, "special_tokens_map", {}),
        "stop_tokens": sorted({int(n) for end in ends if end is not None for n in np.ravel(end)}),
        "sampling": {key: value for key, value in sampling.items() if value is not None},
    }
    graph.metadata["text"] = json.dumps(facts)
