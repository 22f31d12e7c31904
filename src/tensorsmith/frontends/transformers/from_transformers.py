"""From a hub name or a folder to the functions of a library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsmith.common.errors import ArgumentError, originating_in
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.compiler.ir.dtype import FLOAT16, FLOAT32
from tensorsmith.compiler.ops.paged_attention import PAGE
from tensorsmith.frontends.transformers.checkpoint import add_text, load_extractor, load_model
from tensorsmith.frontends.transformers.decoder import import_decoder
from tensorsmith.frontends.transformers.whisper import import_whisper


def import_transformers(
    name: str,
    weights: str | None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    if shapes or constants:
        raise ArgumentError("a language model takes no shapes, constants or example inputs")
    model = load_model(name)
    # Beside rounded weights, the rounding of keys and values is lost.
    cached = FLOAT16 if weights and weights[0] == "q" else FLOAT32
    with originating_in(f"the architecture {model.config.model_type!r}"):
        if model.config.model_type == "whisper":
            graph, facts = import_whisper(model, load_extractor(name), cached)
        else:
            graph, facts = import_decoder(model, cached)
    add_text(graph, name, model, **facts, page_tokens=PAGE)
    return graph
