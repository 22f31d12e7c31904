"""Turns a PyTorch module, an exported program or a .pt2 file into a graph."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorsmith.common.errors import (
    ShapeError,
    UnknownNameError,
    UnsupportedError,
    originating_in,
)
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.ir.sizes import format_shape
from tensorsmith.compiler.ops.movement import reshape
from tensorsmith.frontends.plugins import Plugins
from tensorsmith.frontends.torch import converters  # noqa: F401
from tensorsmith.frontends.torch.call import Call, Complex, as_array, element_type, refuse_training
from tensorsmith.frontends.torch.cases import cases_of_module, cases_of_program
from tensorsmith.frontends.torch.exporting import decompose, load, size_names, split_examples
from tensorsmith.frontends.torch.guards import require_ranges
from tensorsmith.frontends.torch.interpreter import attach_plugins, interpret, refuse_unsupported
from tensorsmith.frontends.torch.paths import Path, choose_paths


def import_torch(
    model: Any,
    shapes: Mapping[str, Sequence[int | str]],
    constants: Mapping[str, Any],
    example_inputs: Any,
    dynamic_shapes: Any,
    plugins: Plugins,
) -> Graph:
    def prepared(traced: ExportedProgram) -> ExportedProgram:
        program = decompose(traced)
        _refuse_changes(program)
        attach_plugins(program.graph_module, plugins)
        refuse_unsupported(program.graph_module)
        return program

    names = {}
    if isinstance(model, torch.nn.Module):
        args, kwargs = split_examples(example_inputs)
        cases = cases_of_module(model, (args, kwargs, dynamic_shapes), prepared)
        names = size_names(model, args, kwargs, dynamic_shapes)
    else:
        traced = model if isinstance(model, ExportedProgram) else load(model)
        cases = cases_of_program(traced, prepared)
    general, region = cases[-1].program, Region(Graph())
    assert isinstance(general, ExportedProgram)
    inputs = _Inputs(general, region.graph, shapes, constants, names).declare()
    require_ranges(general, inputs, region.sizing.require)
    paths = choose_paths(cases, inputs, region.sizing)
    state = _declare_state(paths, region.graph)
    for name, result in _run_paths(paths, [*inputs.values()], state, region).items():
        region.graph.output(name, result)
    return region.graph


def _refuse_changes(program: ExportedProgram) -> None:
    for spec in program.graph_signature.output_specs:
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            raise UnsupportedError(
                f"the model changes its input {spec.target!r} in place, which a library cannot",
                hint="change a clone of it, and return that if the caller needs it",
            )
        if str(spec.target).endswith("num_batches_tracked"):
            refuse_training("a batch normalisation")
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION, OutputKind.TOKEN):
            raise UnsupportedError(
                f"the model changes its own {spec.target or spec.kind.name!r}",
                hint="a buffer would become state: use register_buffer",
            )


def _declare_state(paths: Sequence[Path], graph: Graph) -> dict[str, Value]:
    """An input for each buffer that the model changes. It starts with what that holds now."""
    state = {}
    for program in (path.program for path in paths):
        for name in program.graph_signature.buffers_to_mutate.values():
            if name not in state:
                first = as_array({**program.state_dict, **program.constants}[name])
                state[name] = graph.input(name, first.shape, first.dtype)
                graph.state[name] = f"next_{name}"
                graph.defaults |= {name: first.copy()} if first.any() else {}
    return state


def _run_paths(
    paths: Sequence[Path], inputs: list[Any], state: Mapping[str, Value], region: Region
) -> dict[str, Value]:
    first, *others = paths
    if not others:
        return _run(first, inputs, state, region)
    sides = [region.inner(), region.inner()]
    taken, rest = _run(first, inputs, state, sides[0]), _run_paths(others, inputs, state, sides[1])
    results = region.branch(first.condition, sides, [[*taken.values()], [*rest.values()]])
    return dict(zip(rest, results, strict=True))


def _run(
    path: Path, inputs: list[Any], state: Mapping[str, Value], region: Region
) -> dict[str, Value]:
    """The outputs of one program, by their names."""
    program, weights = path.program, _weights(path.program, region.graph)
    inputs = [region.capture(x) if isinstance(x, Value) else x for x in inputs]
    for (at, axis), size in path.sizes.items():
        shape = inputs[at].shape
        inputs[at] = reshape(inputs[at], (*shape[:axis], size, *shape[axis + 1 :]))
    state = {name: region.capture(x) for name, x in state.items()}
    given, signature = iter(inputs), program.graph_signature
    weights |= {x.arg.name: state[x.target] for x in signature.input_specs if x.target in state}
    operands = [weights.get(x.arg.name) or next(given) for x in signature.input_specs]
    results = interpret(program.graph_module, operands, region)
    changed = [x.target for x in signature.output_specs if x.kind is OutputKind.BUFFER_MUTATION]
    state |= dict(zip(map(str, changed), results, strict=False))
    named = zip(output_names(program.call_spec.out_spec), results[len(changed) :], strict=True)
    call = Call(program.graph.output_node(), region)
    return {
        name: call.boxed(result)
        for name, result in (*named, *((f"next_{name}", x) for name, x in state.items()))
        if result is not None and not isinstance(result, str)
    }


def _weights(program: ExportedProgram, graph: Graph) -> dict[str, Any]:
    stored = {**program.state_dict, **program.constants}
    weights = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind is not InputKind.USER_INPUT:
            with originating_in(f"weight {spec.target!r}"):
                tensor = stored.get(spec.target or "")
                if not isinstance(tensor, torch.Tensor):
                    raise UnsupportedError("it is not a tensor")
                weights[spec.arg.name] = _weight(graph, tensor, str(spec.target))
    return weights


def _weight(graph: Graph, tensor: torch.Tensor, name: str) -> Any:
    if tensor.is_complex():
        return Complex(_weight(graph, tensor.real, name), _weight(graph, tensor.imag, name))
    return graph.shared_constant(as_array(tensor), name)


class _Inputs:
    """Makes the graph's inputs from the user's arguments. Those that are no tensors are fixed."""

    def __init__(
        self,
        program: ExportedProgram,
        graph: Graph,
        shapes: Mapping[str, Sequence[int | str]],
        constants: Mapping[str, Any],
        size_names: Mapping[tuple[int, int], str],
    ) -> None:
        self._graph, self._shapes, self._constants = graph, shapes, constants
        specs = program.graph_signature.input_specs
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self._examples = {
            spec.arg.name: getattr(spec.arg, "value", examples[spec.arg.name])
            for spec in specs
            if spec.kind is InputKind.USER_INPUT
        }
        # Placeholders are in lower case, and avoid Python's built-in names by a number.
        signature = program.module_call_graph[0].signature
        written = (signature and signature.forward_arg_names) or ()
        spelling = {f"{name.lower()}{end}": name for end in ("_1", "") for name in written}
        names = [spelling.get(name, name) for name in self._examples]
        self._names = dict(zip(self._examples, names, strict=True))
        if len(set(names)) < len(names):
            self._names = {name: name for name in self._examples}
        traced = list(self._examples.values())
        self._sizes: dict[str, int | str] = {
            str(traced[at].shape[axis]): name for (at, axis), name in size_names.items()
        }

    def declare(self) -> dict[str, Any]:
        """The value of each argument, by the name of its placeholder."""
        tensors = {
            self._names[key]: example
            for key, example in self._examples.items()
            if isinstance(example, torch.Tensor)
        }
        if unknown := {*self._shapes, *self._constants} - tensors.keys():
            hint = f"the inputs are {', '.join(map(repr, tensors))}"
            raise UnknownNameError(f"there is no input {min(unknown)!r}", hint=hint)
        given = {name: np.shape(array) for name, array in self._constants.items()}
        for name, shape in {**self._shapes, **given}.items():
            with originating_in(f"input {name!r}"):
                self._pin(tensors[name], shape)
        values = {}
        for key, example in self._examples.items():
            with originating_in(f"input {self._names[key]!r}"):
                values[key] = self._value(self._names[key], example)
        return values

    def _pin(self, example: torch.Tensor, shape: Sequence[int | str]) -> None:
        fixed = [int(size) if str(size).isdecimal() else None for size in example.shape]
        if len(shape) != len(fixed) or any(
            size not in (None, wanted) for size, wanted in zip(fixed, shape, strict=True)
        ):
            shown = format_shape("?" if size is None else size for size in fixed)
            raise ShapeError(
                f"the shape {format_shape(shape)} does not fit the exported {shown}",
                hint="sizes are opened by `dynamic_shapes`, when the program is exported",
            )
        self._sizes.update(zip(map(str, example.shape), shape, strict=True))

    def _value(self, name: str, example: Any) -> Any:
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise UnsupportedError("it is a dynamic number", hint="pass it as a tensor")
        if not isinstance(example, torch.Tensor):
            return example
        dtype = element_type(example.dtype)
        if name in self._constants:
            return self._graph.constant(np.asarray(self._constants[name], dtype.numpy), name)
        shape = self._shapes.get(name) or [
            int(size) if size.isdecimal() else self._sizes.setdefault(size, f"{name}.{axis}")
            for axis, size in enumerate(map(str, example.shape))
        ]
        return self._graph.input(name, shape, dtype)


def output_names(structure: Any) -> list[str]:
    """The keys and fields that lead to each result, or `output`, `output_0`, `output_1`..."""
    tree = pytree.tree_unflatten(list(range(structure.num_leaves)), structure)
    names = []
    for path, _ in pytree.tree_flatten_with_path(tree)[0]:
        parts = [re.sub(r"^\['?|'?\]$|^\.", "", str(step)) for step in path]
        is_named = bool(parts) and not parts[0].isdecimal()
        names.append("_".join(parts if is_named else ["output", *parts]))
    return names
