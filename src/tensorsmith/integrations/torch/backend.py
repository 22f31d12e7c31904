"""The back end of `torch.compile(model, backend="tensorsmith")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from typing import Any

import torch
from torch import _inductor as inductor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config as tracing
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.export import exported_program
from torch.fx import GraphModule

from tensorsmith.common.errors import ArgumentError, UnsupportedError
from tensorsmith.frontends.torch.call import CONVERTERS
from tensorsmith.frontends.torch.exporting import decompositions
from tensorsmith.integrations.torch.fallback import FallbackWarning, reason, report, uncompiled
from tensorsmith.integrations.torch.gradients import (
    can_be_repeated,
    detached,
    records_gradients,
    with_gradients,
)
from tensorsmith.integrations.torch.partition import Partition
from tensorsmith.integrations.torch.pieces import Options
from tensorsmith.integrations.torch.translation import example


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph that Dynamo captured. The libraries are built at the first call."""
    settings = _read_options(options or {}, mode)
    try:
        compiled = _compile(module, inputs, settings)
    except (FallbackWarning, RestartAnalysis):
        raise
    except Exception as error:
        report(f"a whole graph: {reason(error)}")
        return uncompiled(module)
    in_torch = uncompiled(module)

    def run(*arguments: Any) -> Any:
        # Dynamo does not guard against this, and a library would drop the tangents.
        if forward_ad._current_level >= 0:
            report("a whole graph, in forward-mode differentiation")
            return in_torch(*arguments)
        return compiled(*arguments)

    return run


def _read_options(options: Mapping[str, Any], mode: str | None) -> Options:
    """Inductor's modes and options are about its own code, so they change nothing here."""
    if mode:
        inductor.list_mode_options(mode)
    known = [field.name for field in fields(Options)]
    for key in options:
        if key not in known and key.replace("-", "_") not in inductor.list_options():
            hint = f"the options are {', '.join(known)}"
            raise ArgumentError(f"the back end has no option {key!r}", hint=hint)
    return Options(**{key: value for key, value in options.items() if key in known})


def _compile(module: GraphModule, inputs: Sequence[Any], settings: Options) -> Callable[..., Any]:
    needs_gradients, had_gradients = records_gradients(module), torch.is_grad_enabled()

    def compile_aten(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        if needs_gradients and not (had_gradients and can_be_repeated(graph)):
            raise UnsupportedError(
                "it records gradients and also has effects, such as random numbers or changes "
                "in place; call .eval() and run it under torch.no_grad()"
            )
        partition = Partition(graph)
        if partition.refused:
            report(partition.summary())
        stitched = partition.stitched(_weights(graph), settings).forward

        def run(arguments: list[Any]) -> Any:
            return stitched(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    keeping_whole, table = _decompositions()
    # No backward pass is traced, so a checkpoint has nothing to compute again.
    with keeping_whole, tracing.patch(remat_using_tags_for_fwd_loss_bwd_graph=False):
        trace = aot_autograd(fw_compiler=compile_aten, decompositions=table)
        compiled = trace(module, detached(inputs) if needs_gradients else inputs)
    return with_gradients(compiled, module) if needs_gradients else compiled


def _decompositions() -> tuple[AbstractContextManager[Any], dict[Any, Any]]:
    """Trace to the operators that `ts.compile` would get from `torch.export`.

    Unless it is told otherwise, tracing breaks up composite ones, such as attention.
    """
    split = exported_program._split_decomp_table_to_cia_and_python_decomp
    composite, table = split(decompositions())
    whole = {op: rule for op, rule in composite.items() if op in CONVERTERS}
    return exported_program._override_composite_implicit_decomp(whole), table


def _weights(graph: GraphModule) -> set[torch.fx.Node]:
    """The parameters and buffers of fixed sizes that are worth packing, and that stay unchanged."""
    facts: Any = TracingContext.get().fw_metadata
    changed = {at for at, info in enumerate(facts.input_info) if info.mutates_data}
    return {
        node
        for at, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if at in facts.static_input_indices
        and at not in changed
        and isinstance(example(node), torch.Tensor)
        and all(isinstance(size, int) for size in example(node).shape)
        and not all(_reads_once(user, node) for user in node.users)
    }


def _reads_once(call: torch.fx.Node, weight: torch.fx.Node) -> bool:
    """Whether packing `weight` would save the call less than it costs to watch it for changes."""
    if call.target is torch.ops.aten.linear.default and call.args[1] is weight:
        return all(isinstance(size, int) and size == 1 for size in example(call).shape[:-1])
    return call.target is torch.ops.aten.embedding.default
