"""From a part of a checkpoint's model to a program, and from that to nodes of a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from transformers.initialization import no_init_weights

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.ir.dtype import FLOAT32
from tensorsmith.compiler.ops.precision import converted
from tensorsmith.frontends.torch import converters  # noqa: F401
from tensorsmith.frontends.torch.call import as_array
from tensorsmith.frontends.torch.exporting import decompose, export
from tensorsmith.frontends.torch.interpreter import interpret, refuse_unsupported
from tensorsmith.frontends.transformers.equal_layers import tracing_each_kind_once, write_out_layers

# By the id of its stand-in, what gives a graph a weight as it is stored, under a name.
Stored: TypeAlias = dict[int, Callable[[Graph, str], Value]]
# These would see only the tokens of one call.
_ALONG_TOKENS = ("arange", "conv", "cumsum", "scaled_dot_product", "tril", "triu")


def take_weights(model: Any) -> Stored:
    """Leaves float32 stand-ins, whose memory is never touched."""
    stored: Stored = {}
    saved = model.state_dict().keys()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_floating_point() or tensor.dtype is torch.float32:
            continue
        if name in saved:
            stored[id(tensor)], tensor.data = partial(_wide, tensor.data), torch.empty(tensor.shape)
        else:
            # What the model computes for itself, such as a scale, was rounded like its weights.
            with no_init_weights():
                wide = type(model)._from_config(deepcopy(model.config), dtype=torch.float32)
            tensor.data = wide.get_buffer(name)
    return stored


def _wide(tensor: torch.Tensor, graph: Graph, name: str) -> Value:
    return converted(graph.shared_constant(as_array(tensor), name), FLOAT32)


def trace(
    root: torch.nn.Module, layers: int, examples: tuple[torch.Tensor, ...], open_sizes: Any = None
) -> ExportedProgram:
    """`root` has a list of so many `layers`."""
    with torch.no_grad():
        try:
            with tracing_each_kind_once(root, layers):
                program = export(root, examples, {}, open_sizes)
        except UnsupportedError:
            program = export(root, examples, {}, open_sizes)
    program.graph.eliminate_dead_code()
    for node in program.graph.nodes:
        kind = str(node.target).removeprefix("aten.")
        is_open = any(
            isinstance(n, torch.SymInt) for n in getattr(node.meta.get("val"), "shape", ())
        )
        if kind.startswith(_ALONG_TOKENS) and is_open:
            raise UnsupportedError(f"it relates tokens by {kind}, outside its attention")
    write_out_layers(program := decompose(program))
    return program


def apply(
    program: ExportedProgram, stored: Stored, inputs: Iterable[Value], region: Region
) -> Sequence[Value]:
    """Add what `program` does with `inputs` and its weights to `region`, and give its results."""
    tensors, given, operands = {**program.state_dict, **program.constants}, iter(inputs), []
    for spec in program.graph_signature.input_specs:
        if spec.target is None:
            operands.append(next(given))
            continue
        tensor: Any = tensors[spec.target]
        if id(tensor) in stored:
            operands.append(stored[id(tensor)](region.graph, spec.target))
        else:
            operands.append(region.graph.shared_constant(as_array(tensor), spec.target))
    refuse_unsupported(program.graph_module)
    return interpret(program.graph_module, operands, region)
