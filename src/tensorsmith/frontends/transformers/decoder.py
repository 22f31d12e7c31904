"""Turns a decoder of any architecture into one function, which takes tokens and has a cache.

docs/reference/formats.md describes that function.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.ir.dtype import INT64, DType
from tensorsmith.compiler.ops.paged_attention import PAGE, paged_attention, write_pages
from tensorsmith.frontends.torch.call import Call
from tensorsmith.frontends.torch.interpreter import CONVERTER
from tensorsmith.frontends.transformers import hooks
from tensorsmith.frontends.transformers.last_token import finish_last_token_alone
from tensorsmith.frontends.transformers.tracing import Stored, apply, trace

_ATTEND = torch.ops.tensorsmith.attend.default


def import_decoder(model: Any, stored: Stored, cached: DType) -> tuple[Graph, dict[str, Any]]:
    """The function, and what `tensorsmith.text` must know of it."""
    model.config._attn_implementation = model.config._experts_implementation = hooks.NAME
    context = _context(model)
    program = trace_decoder(_LastLogits(model), model.config.get_text_config().num_hidden_layers)
    return decoder_graph(program, stored, cached), {"context": context}


def _context(model: Any) -> int:
    """Rotations that change with the length keep their first form, and the context its end."""
    config = model.config.get_text_config()
    if not (context := getattr(config, "max_position_embeddings", None)):
        raise UnsupportedError("it has no max_position_embeddings")
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope":
            context = config.rope_parameters["original_max_position_embeddings"]
        if getattr(module, "rope_type", None) in ("longrope", "dynamic"):
            module.rope_type = "default"
    return int(context)


class _LastLogits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
        given = {"position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        return self.model(input_ids=tokens, **given, use_cache=False, logits_to_keep=1).logits[
            :, -1
        ]


def trace_decoder(root: torch.nn.Module, layers: int) -> ExportedProgram:
    """`root` takes tokens and their positions, and gives the logits after the last."""
    examples = tuple(torch.zeros(2, 3, dtype=torch.int64) for _ in range(2))
    program = trace(root, layers, examples, [dict.fromkeys((0, 1), Dim.DYNAMIC)] * 2)
    attentions = program.graph.find_nodes(op="call_function", target=_ATTEND)
    if len(attentions) < layers:
        raise UnsupportedError("not all its layers use transformers' interface for attention")
    finish_last_token_alone(program, attentions)
    return program


def decoder_graph(program: ExportedProgram, stored: Stored, cached: DType) -> Graph:
    region = Region(graph := Graph())
    tokens = graph.input("tokens", ["batch", "length"], INT64)
    places = graph.input("starts", ["batch"], INT64), graph.input("pages", ["batch", "n"], INT64)
    steps = region.sizing.arange(0, tokens.shape[1], 1, INT64)
    positions = ops.reshape(places[0], (tokens.shape[0], 1)) + steps
    for node in program.graph.find_nodes(op="call_function", target=_ATTEND):
        node.meta[CONVERTER] = partial(_attend, places, cached)
    (logits,) = apply(program, stored, [tokens, positions], region)
    graph.outputs = {"logits": logits, **graph.outputs}
    return graph


def add_cache(keys: Value, values: Value, places: tuple[Value, Value], dtype: DType) -> Value:
    """Give the function one more layer of state, and write to that."""
    graph, name = keys.graph, f"cache_{len(keys.graph.state)}"
    shape = "capacity", keys.shape[2], (keys.shape[3] + values.shape[3]) * PAGE
    cache: Value = write_pages(graph.input(name, shape, dtype), keys, values, *places)
    graph.state[name] = f"next_{name}"
    graph.output(f"next_{name}", cache)
    return cache


def _attend(
    places: tuple[Value, Value],
    dtype: DType,
    call: Call,
    query: Value,
    keys: Value,
    values: Value,
    *options: Any,
) -> Any:
    cache, (starts, pages) = add_cache(keys, values, places, dtype), places
    if query.shape[1] is not keys.shape[1]:  # Only the last token asks.
        starts = starts + call.graph.from_elements([keys.shape[1] - 1], (), INT64)
    return paged_attention(query, cache, starts, pages, *options)
