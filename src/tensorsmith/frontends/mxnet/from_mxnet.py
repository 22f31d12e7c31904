"""Turns an MXNet model into a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorsmith.common.errors import (
    ArgumentError,
    ModelError,
    ShapeError,
    UnknownNameError,
    UnsupportedError,
    originating_in,
)
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.frontends.mxnet import converters  # noqa: F401
from tensorsmith.frontends.mxnet.attributes import check_attributes
from tensorsmith.frontends.mxnet.params_file import element_type
from tensorsmith.frontends.mxnet.symbol import (
    Entry,
    Reference,
    Symbol,
    Weights,
    from_block,
    from_files,
)
from tensorsmith.frontends.mxnet.symbol_node import CONVERTERS, Node

Shapes: TypeAlias = Mapping[str, Sequence[int | str]]

# These layers take the labels as a second input, which only training reads.
_LOSSES = ("SoftmaxOutput", "Softmax", "LinearRegressionOutput", "LogisticRegressionOutput")
_WEIGHT_NAMES = ("_weight", "_bias", "_gamma", "_beta", "_mean", "_var")


def import_mxnet(model: Any, shapes: Shapes, constants: Mapping[str, Any]) -> Graph:
    """`model` is a Gluon block, or the path of either of the two files."""
    if both := shapes.keys() & constants.keys():
        raise ArgumentError(f"the input {min(both)!r} is in both `shapes` and `constants`")
    if isinstance(model, str | os.PathLike):
        symbol, weights = from_files(model)
    else:
        symbol, weights = from_block(model, [*shapes, *constants] or ["data"])
    return import_symbol(symbol, weights, shapes, constants)


def import_symbol(
    symbol: Symbol,
    weights: Weights,
    shapes: Shapes,
    constants: Mapping[str, Any] | None = None,
    dtypes: Mapping[str, str] | None = None,
) -> Graph:
    entries, constants = _needed(symbol), constants or {}
    _refuse_unsupported(list(entries.values()))
    variables = {entry.name: entry for entry in entries.values() if entry.op == "null"}
    _check_inputs([name for name in variables if name not in weights], [*shapes, *constants])
    region = Region(Graph())
    graph, usual = region.graph, _usual_dtype(list(entries.values()), weights)
    named: dict[str, Value] = {}
    for name, entry in variables.items():
        with originating_in(f"input {name!r}"):
            stated = Node(entry.attributes, (), region.sizing).integer("__dtype__", -1)
            dtype = (dtypes or {}).get(name) or (usual if stated < 0 else element_type(stated))
            if name in weights:
                named[name] = graph.shared_constant(weights[name], name)
            elif name in constants:
                named[name] = graph.constant(np.asarray(constants[name], dtype), name)
            else:
                named[name] = graph.input(name, shapes[name], dtype)
    results: dict[int, list[Value]] = {}

    def value(reference: Reference) -> Value:
        at, which = reference
        if which >= len(results[at]):
            raise UnsupportedError(f"result {which} of {entries[at].name!r} is not available")
        return results[at][which]

    for at, entry in entries.items():
        if entry.op == "null":
            results[at] = [named[entry.name]]
            continue
        with graph.labelled(entry.name), originating_in(f"{entry.op} {entry.name!r}"):
            check_attributes(entry)
            node = Node(entry.attributes, list(map(value, _operands(entry))), region.sizing)
            result = CONVERTERS[entry.op](node)
            if unread := node.unread():
                raise ModelError(f"it has no use for its input {unread[0].name!r}")
        results[at] = result if isinstance(result, list) else [result]
    for at, head in enumerate(symbol.heads):
        graph.output("output" if len(symbol.heads) == 1 else f"output_{at}", value(head))
    return graph


def _operands(entry: Entry) -> Sequence[Reference]:
    return entry.inputs[:1] if entry.op in _LOSSES else entry.inputs


def _needed(symbol: Symbol) -> dict[int, Entry]:
    """The entries that inference reads, by position."""
    needed = {at for at, _ in symbol.heads}
    for at in reversed(range(len(symbol.entries))):
        if at in needed:
            needed.update(source for source, _ in _operands(symbol.entries[at]))
    return {at: symbol.entries[at] for at in sorted(needed)}


def _refuse_unsupported(entries: Sequence[Entry]) -> None:
    first = {entry.op: entry.name for entry in reversed(entries)}
    if missing := sorted(first.keys() - CONVERTERS.keys() - {"null"}):
        listed = ", ".join(f"{op} (at {first[op]!r})" for op in missing)
        raise UnsupportedError(f"unsupported MXNet operators: {listed}")


def _check_inputs(inputs: Sequence[str], given: Sequence[str]) -> None:
    """The symbol does not say which of its variables are inputs: those are, that have no value."""
    left = [name for name in inputs if name not in given]
    if lost := [name for name in left if name.endswith(_WEIGHT_NAMES)]:
        raise ModelError(
            f"the weights lack {lost[0]!r}" + (f" and {len(lost) - 1} more" if lost[1:] else ""),
            hint="write both files with `block.export`, since `save_parameters` uses other names",
        )
    if unknown := [name for name in given if name not in inputs]:
        hint = f"the inputs are {', '.join(map(repr, inputs))}"
        raise UnknownNameError(f"there is no input {unknown[0]!r}", hint=hint)
    if left:
        raise ShapeError(
            f"an MXNet model does not give the shape of its input {left[0]!r}",
            hint=f"pass `shapes=`, or an option such as --shape {left[0]}=1,3,224,224",
        )


def _usual_dtype(entries: Sequence[Entry], weights: Weights) -> str:
    """MXNet infers an input's type from the weights that it meets, unless a cast comes first."""
    for entry in entries:
        if entry.op in ("Cast", "cast", "amp_cast"):
            break
        if entry.name.endswith("weight") and entry.name in weights:
            return weights[entry.name].dtype.name
    return "float32"
