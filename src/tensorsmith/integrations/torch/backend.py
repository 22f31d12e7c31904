"""The back end of `torch.compile(model, backend="tensorsmith")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.export import exported_program
from torch.fx import GraphModule

from tensorsmith.errors import ArgumentError
from tensorsmith.frontends.torch.call import CONVERTERS
from tensorsmith.frontends.torch.program import decompositions
from tensorsmith.integrations.torch.fallback import report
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
    known = [field.name for field in fields(Options)]
    if unknown := ["mode"] if mode else [key for key in options or () if key not in known]:
        hint = f"the options are {', '.join(known)}"
        raise ArgumentError(f"the back end has no option {unknown[0]!r}", hint=hint)
    settings, needs_gradients = Options(**options or {}), records_gradients(module)
    had_gradients, partitions = torch.is_grad_enabled(), []

    def compile_aten(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        partition = Partition(graph)
        if not needs_gradients or (had_gradients and can_be_repeated(graph, partition.refused)):
            partitions.append(partition)
        stitched = partition.stitched(_weights(graph), settings).forward

        def run(arguments: list[Any]) -> Any:
            return stitched(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    keeping_whole, table = _decompositions()
    with keeping_whole:
        trace = aot_autograd(fw_compiler=compile_aten, decompositions=table)
        compiled = trace(module, detached(inputs) if needs_gradients else inputs)
    if not partitions:
        report(
            "a whole graph, which records gradients and also has effects, such as random numbers "
            "or changes in place; call .eval() and run it under torch.no_grad()"
        )
        return module.forward
    if partitions[0].refused:
        report(partitions[0].summary())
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
    """The parameters and buffers that have fixed sizes, and that the graph does not change."""
    facts: Any = TracingContext.get().fw_metadata
    changed = {at for at, info in enumerate(facts.input_info) if info.mutates_data}
    return {
        node
        for at, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if at in facts.static_input_indices
        and at not in changed
        and isinstance(example(node), torch.Tensor)
        and all(isinstance(size, int) for size in example(node).shape)
    }
