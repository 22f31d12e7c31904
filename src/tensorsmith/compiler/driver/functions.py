"""Reads the models of a library's functions, and pairs the inputs and outputs of their state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    ModelError,
    ShapeError,
    UnknownNameError,
    originating_in,
)
from tensorsmith.compiler.driver.options import Options
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.compiler.graph.rewrite import everywhere, rewrite

_PER_FUNCTION = ("shapes", "constants", "example_inputs", "dynamic_shapes", "state")
_RESERVED = ("_", "tensorsmith_")


def read_functions(model: Any, options: Options) -> Graph:
    """The graph of the first function, which has the others."""
    if not isinstance(model, Mapping):
        return _read(model, options)
    if not model:
        raise ArgumentError("there is no model in the dict")
    parts = {option: _by_function(option, options, model) for option in _PER_FUNCTION}
    graphs = []
    for name, one in model.items():
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()) or (
            name.startswith(_RESERVED)
        ):
            hint = "use letters, digits and underscores"
            raise ArgumentError(f"{name!r} cannot name a function", hint=hint)
        with originating_in(f"function {name!r}"):
            graphs.append(_read(one, replace(options, **{k: v(name) for k, v in parts.items()})))
            if graphs[-1].siblings:
                raise ArgumentError("the model has several functions of its own")
        graphs[-1].name = name
    first, *first.siblings = graphs
    first.files_read = {path: x for graph in graphs for path, x in graph.files_read.items()}
    return first


def _by_function(option: str, options: Options, models: Mapping[str, Any]) -> Callable[[str], Any]:
    given = getattr(options, option) or {}
    if not isinstance(given, Mapping) or not given.keys() <= models.keys():
        hint = f"the functions are {', '.join(map(str, models))}"
        raise ArgumentError(f"`{option}` must be a dict by the names of functions", hint=hint)
    return given.get


def _read(model: Any, options: Options) -> Graph:
    # The copy keeps later changes to the caller's graph out of `get_source`.
    graph = everywhere(rewrite, options.read(model))
    if not graph.outputs:
        raise ModelError("the model has no outputs")
    if not isinstance(options.state, Mapping | None):
        raise ArgumentTypeError("`state` must be a dict from inputs' names to outputs' names")
    graph.state = {**graph.state, **(options.state or {})}
    for name, result in graph.state.items():
        _require_pair(graph, name, result)
    return graph


def _require_pair(graph: Graph, name: str, result: str) -> None:
    inputs = {value.name: value for value in graph.inputs}
    for role, wanted, known in (("input", name, inputs), ("output", result, graph.outputs)):
        if not isinstance(wanted, str) or wanted not in known:
            hint = f"the {role}s are {', '.join(map(repr, known))}"
            raise UnknownNameError(f"there is no {role} {wanted!r} for the state", hint=hint)
    if [*graph.state.values()].count(result) > 1:
        raise ArgumentError(f"the output {result!r} feeds two inputs, and can feed one")
    before, after = inputs[name], graph.outputs[result]
    sizes = zip(before.shape, after.shape, strict=False)
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    if differs or before.ndim != after.ndim or before.dtype is not after.dtype:
        raise ShapeError(
            f"the output {result!r} is {after.dtype}{list(after.shape)}, and cannot feed "
            f"the input {name!r}, which is {before.dtype}{list(before.shape)}"
        )
