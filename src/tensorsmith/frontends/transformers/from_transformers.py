"""From a hub name, a folder or a GGUF file to the functions of a library."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorsmith.common.errors import ArgumentError, MissingPackageError, originating_in
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.compiler.ir.dtype import FLOAT16, FLOAT32
from tensorsmith.compiler.ops.paged_attention import PAGE
from tensorsmith.frontends.transformers.checkpoint import (
    add_text,
    load_extractor,
    load_model,
    load_tokenizer,
)
from tensorsmith.frontends.transformers.decoder import import_decoder
from tensorsmith.frontends.transformers.encoders import import_encoder
from tensorsmith.frontends.transformers.tracing import take_weights
from tensorsmith.frontends.transformers.whisper import import_whisper

if TYPE_CHECKING:
    from tensorsmith.frontends.transformers.gguf_file import GgufFile


def import_transformers(
    name: str,
    weights: str | None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    # Beside rounded weights, the rounding of activations, keys and values is lost.
    rounds = bool(weights and weights[0] == "q")
    cached = FLOAT16 if rounds else FLOAT32
    if file := open_gguf(name):
        model, stored = file.model(rounds=rounds)
    else:
        model, stored = load_model(name), {}
    if model.can_generate() and (shapes or constants):
        raise ArgumentError("a language model takes no shapes, constants or example inputs")
    with originating_in(f"the architecture {model.config.model_type!r}"):
        if not model.can_generate():
            return import_encoder(name, model, shapes or {}, constants or {})
        if model.config.model_type == "whisper":
            graph, facts = import_whisper(model, load_extractor(name), cached)
        else:
            graph, facts = import_decoder(model, take_weights(model) | stored, cached)
    if file:
        name, tokenizer = Path(name).stem, file.tokenizer()
        facts["ends"] = file.stop_tokens(tokenizer)
    else:
        tokenizer = load_tokenizer(name)
    add_text(graph, name, model, tokenizer, **facts, page_tokens=PAGE)
    return graph


def open_gguf(name: str) -> GgufFile | None:
    """None for a checkpoint's folder, or its name on the hub."""
    if not os.path.isfile(name):
        return None
    if find_spec("gguf") is None:
        raise MissingPackageError("a GGUF file", "gguf", extra="transformers")
    from tensorsmith.frontends.transformers.gguf_file import GgufFile

    return GgufFile(name)
