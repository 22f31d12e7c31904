"""Compiles a model. The stages from graph to loops are all listed here."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from tensorsmith.choices import Decisions
from tensorsmith.codegen.cache import content_key
from tensorsmith.driver.host import host_program
from tensorsmith.driver.kernels import KernelTable
from tensorsmith.driver.module import CompiledModule, Lowered, Progress, make_module, silent
from tensorsmith.driver.tuning_log import read_tuning
from tensorsmith.errors import ModelError, UnsupportedError
from tensorsmith.files import StrPath
from tensorsmith.frontends import import_model
from tensorsmith.graph.graph import Graph
from tensorsmith.graph.passes.affine import fold_channel_scales
from tensorsmith.graph.passes.algorithms import Blocking, choose_algorithms
from tensorsmith.graph.passes.cleanup import drop_identities, separate_outputs
from tensorsmith.graph.passes.constants import fold_constants
from tensorsmith.graph.passes.gelu import recognise_gelu
from tensorsmith.graph.passes.integer_products import pack_integer_products
from tensorsmith.graph.passes.projections import merge_projections
from tensorsmith.graph.passes.quantization import fold_quantization
from tensorsmith.graph.passes.scales import gather_scales
from tensorsmith.graph.rewrite import all_graphs, everywhere, rewrite
from tensorsmith.ir.names import Names
from tensorsmith.lang.printer import format_tensors
from tensorsmith.schedules.gpu.grid import PANEL_BYTES
from tensorsmith.schedules.integer_dots import dots_of
from tensorsmith.schedules.machine import Machine
from tensorsmith.target import Target, as_target

_log = logging.getLogger("tensorsmith")


def _passes(blocking: Blocking) -> list[tuple[str, Callable[[Graph], Graph]]]:
    return [
        ("drop identities", drop_identities),
        *([("fold quantization", fold_quantization)] if blocking.dots else []),
        ("fold constants", fold_constants),
        ("fold channel scales", fold_channel_scales),
        ("pack integer products", partial(pack_integer_products, blocking=blocking)),
        ("recognise GELU", recognise_gelu),
        ("gather scales", gather_scales),
        ("merge projections", merge_projections),
        ("choose algorithms", partial(choose_algorithms, blocking=blocking)),
        ("pack weights", fold_constants),
        ("separate outputs", separate_outputs),
    ]


def compile(  # noqa: A001
    model: Any,
    target: str | Target = "cpu",
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    constants: Mapping[str, Any] | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    winograd: bool = True,
    tuning: StrPath | None = None,
    plugins: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> CompiledModule:
    """Compile a model into a module with one function, `main`.

    `model` is an ONNX or .pt2 file, an `onnx.ModelProto`, an `ExportedProgram`, a `ts.Graph`, or a
    PyTorch module with the `example_inputs` and `dynamic_shapes` that `torch.export` takes.
    It may also be a Gluon block, or either of the two files that MXNet exports.
    `shapes` fixes or names the sizes of inputs, and `constants` turns inputs into constants
    with the given contents. Winograd's algorithm makes 3x3 convolutions faster
    but spreads a NaN or an infinity over a 4x4 tile; `winograd=False` turns it off.
    GPUs never use it. `tuning` is a log that `tensorsmith tune` wrote, for a CPU.
    `plugins` supplies operators that are missing: a manager, or names and functions on tensors.
    `progress(stage, done, total)` is called as the work advances.
    """
    target, progress = as_target(target), progress or silent
    if target.gpu and tuning is not None:
        raise UnsupportedError(f"the tuner works for CPUs only, and the target is {target.kind}")
    decisions = Decisions(read_tuning(tuning, target))
    progress("reading", 0, 1)
    imported = import_model(model, shapes, constants, example_inputs, dynamic_shapes, plugins)
    # The copy keeps later changes to the caller's graph out of `get_source`.
    graph = everywhere(rewrite, imported)
    if not graph.outputs:
        raise ModelError("the model has no outputs")
    blocking = blocking_for(target, winograd, decisions)
    source = {"hash": _fingerprint(graph), "metadata": graph.metadata}
    lower = partial(_lower, graph, target, blocking, source)
    return make_module(lower, target, progress, key=content_key(repr(source), repr(blocking)))


def blocking_for(target: Target, winograd: bool, decisions: Decisions) -> Blocking:
    if target.gpu:
        return Blocking(PANEL_BYTES, winograd=False)
    machine = Machine(target.processor)
    return Blocking(machine.panel_bytes, winograd, decisions, dots_of(target.processor))


def optimize(graph: Graph, blocking: Blocking, progress: Progress) -> Graph:
    passes = _passes(blocking)
    for done, (name, run) in enumerate(passes, start=1):
        start = time.perf_counter()
        graph = everywhere(run, graph)
        _log.debug("after %s, which took %.3f s:\n%s", name, time.perf_counter() - start, graph)
        progress("optimizing the graph", done, len(passes))
    return graph


def _lower(
    graph: Graph, target: Target, blocking: Blocking, source: dict[str, Any], progress: Progress
) -> Lowered:
    graph = optimize(graph, blocking, progress)
    table = KernelTable(target, blocking.decisions)
    program, weights = host_program(graph, table, partial(progress, "scheduling"))
    expressions = "\n\n".join(f"# {name}\n{text}" for name, text in table.definitions.items())
    levels = {"graph": str(graph), "expressions": expressions}
    return Lowered(program, weights.arrays, source, levels, table.origins)


def _fingerprint(graph: Graph) -> str:
    """A hash of all that the graph computes: its structure, its definitions and its weights."""
    names, graphs = Names(), all_graphs(graph)
    nodes = [node for one in graphs for node in one.nodes]
    parts: list[str | memoryview] = [str(graph), repr([value.name for value in graph.inputs])]
    definitions = dict.fromkeys(node.definition for node in nodes)
    parts += [format_tensors(definition.results, names) for definition in definitions]
    parts += [
        names.of(s, str(s)) for value in graph.inputs for s in value.shape if not isinstance(s, int)
    ]
    used = [value for node in nodes for value in node.inputs]
    used += [value for one in graphs for value in one.outputs.values()]
    digests = {value: _digest(value.data) for value in set(used) if value.data is not None}
    parts += [repr((name, x.shape, _digest(x))) for name, x in graph.defaults.items()]
    return content_key(*parts, *(digests.get(value, "") for value in used))


def _digest(array: NDArray[Any]) -> str:
    return content_key(array.reshape(-1).view("uint8").data)
