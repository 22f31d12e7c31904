"""Turns a TensorFlow Lite model into a graph, with a function for each of its signatures."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    ShapeError,
    UnknownNameError,
    UnsupportedError,
    originating_in,
)
from tensorsmith.common.files import StrPath
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.graph.passes.constants import constant_value
from tensorsmith.compiler.graph.rewrite import everywhere
from tensorsmith.compiler.ir.sizes import format_shape
from tensorsmith.frontends.tflite.channels_first import keep_channels_first
from tensorsmith.frontends.tflite.converters.flow_and_state import variable_name
from tensorsmith.frontends.tflite.frames import Frame
from tensorsmith.frontends.tflite.model_file import Model, Signature, Subgraph, Tensor, read_tflite
from tensorsmith.frontends.tflite.step import CONVERTERS, Item
from tensorsmith.frontends.tflite.tensor_data import element_type

Shapes: TypeAlias = Mapping[str, Sequence[int | str]]

_USUAL_SIGNATURE = "serving_default"
_CALLS = ("then", "otherwise", "condition", "body")
_MOST_STATE = 1 << 28


def import_tflite(source: Model | StrPath, shapes: Shapes, constants: Mapping[str, Any]) -> Graph:
    model = source if isinstance(source, Model) else read_tflite(source)
    signatures = {key: model.signatures[key] for key in signature_keys(model)}
    _refuse_unsupported(reached(model, [one.subgraph for one in signatures.values()]))
    inputs = dict.fromkeys(name for one in signatures.values() for name in one.inputs)
    if unknown := {*shapes, *constants} - inputs.keys():
        hint = f"the inputs are {', '.join(map(repr, inputs))}"
        raise UnknownNameError(f"there is no input {min(unknown)!r}", hint=hint)
    if both := shapes.keys() & constants.keys():
        raise ArgumentError(f"the input {min(both)!r} is in both `shapes` and `constants`")
    graphs = [_function(model, one, shapes, constants) for one in signatures.values()]
    for graph, key in zip(graphs, signatures, strict=True) if graphs[1:] else ():
        graph.name = re.sub(r"\W", "_", key, flags=re.ASCII).strip("_")
        if not graph.name.isidentifier() or graph.name.startswith("tensorsmith_"):
            graph.name = f"signature_{graph.name}"
    if len({graph.name for graph in graphs}) < len(graphs):
        raise UnsupportedError(f"the signatures {', '.join(signatures)} have names too alike")
    first, *first.siblings = graphs
    return everywhere(keep_channels_first, first)


def signature_keys(model: Model) -> list[str]:
    """The entry function's comes first."""
    return sorted(model.signatures, key=lambda key: key != _USUAL_SIGNATURE)


def reached(model: Model, starts: Sequence[Subgraph]) -> list[Subgraph]:
    """`starts`, and then all that they call."""
    found, seen = list(starts), set(starts)
    for subgraph in found:
        for options in (operator.options for operator in subgraph.operators):
            called = {model.subgraph(options[name]): None for name in _CALLS if name in options}
            found += [one for one in called if one not in seen]
            seen.update(called)
    return found


def _refuse_unsupported(subgraphs: Sequence[Subgraph]) -> None:
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    first = {operator.name: operator.label for operator in reversed(operators)}
    if missing := sorted(first.keys() - CONVERTERS.keys()):
        hint = None
        if any(name in ("edgetpu-custom-op", "ethos-u", "DISPATCH_OP") for name in missing):
            hint = "this file was compiled for an accelerator, so use the one that it was made from"
        elif any(x and x.dtype == "string" for one in operators for x in one.inputs):
            hint = "convert the model without its steps on text, and pass it numbers"
        listed = ", ".join(f"{name} (at {first[name]!r})" for name in missing)
        raise UnsupportedError(f"unsupported TensorFlow Lite operators: {listed}", hint=hint)


def _function(
    model: Model, signature: Signature, shapes: Shapes, constants: Mapping[str, Any]
) -> Graph:
    frame = Frame(model, Region(graph := Graph()), {})
    inputs: dict[Tensor, Item] = {}
    for name, tensor in signature.inputs.items():
        with originating_in(f"input {name!r}"):
            if name in constants:
                inputs[tensor] = graph.constant(typed_input(tensor, constants[name]), name)
            else:
                shape = list(_input_shape(tensor, shapes.get(name)))
                shape[:1] = ["batch"] if model.shares_batch and shape[:1] == [None] else shape[:1]
                inputs[tensor] = graph.input(name, shape, element_type(tensor))
    variables, cells = _declare_variables(frame, signature.subgraph), _cells(signature.subgraph)
    for name, tensor in cells.items():
        inputs[tensor] = _declare_state(graph, name, _zeros(tensor))
    frame.run(signature.subgraph, inputs)
    outputs = {name: frame.read(tensor) for name, tensor in signature.outputs.items()}
    outputs |= {graph.state[name]: frame.variables[name] for name in variables}
    outputs |= {graph.state[name]: frame.read(tensor) for name, tensor in cells.items()}
    for name, item in outputs.items():
        if not isinstance(item, Value):
            raise UnsupportedError(f"the output {name!r} is not a tensor of real numbers")
        graph.output(name, item)
    if levels := _levels({**signature.inputs, **signature.outputs}):
        graph.metadata["quantization"] = json.dumps(levels)
    return graph


def _levels(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """What a caller needs to make sense of quantised inputs and outputs."""
    return {
        name: {"scale": q.scale.squeeze().tolist(), "zero_point": q.zero_point.squeeze().tolist()}
        for name, tensor in tensors.items()
        if (q := tensor.quantization)
    }


def _input_shape(tensor: Tensor, given: Sequence[int | str] | None) -> Sequence[int | str | None]:
    # A tensor of unknown rank looks like a scalar.
    if given is not None and tensor.shape and len(given) != len(tensor.shape):
        shown = format_shape("?" if size < 0 else size for size in tensor.shape)
        raise ShapeError(
            f"the shape {format_shape(given)} does not have the rank of the model's {shown}"
        )
    return [None if size < 0 else size for size in tensor.shape] if given is None else given


def typed_input(tensor: Tensor, given: Any) -> NDArray[Any]:
    """`given` in the type of the input, unless converting would change it beyond rounding."""
    array, dtype = np.asarray(given), element_type(tensor)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy) if array.dtype.kind in "biufV" else None
    if converted is None or not (dtype.is_float or np.array_equal(converted, array)):
        raise ArgumentTypeError(f"it is given values that {dtype} cannot hold")
    if array.size == 1 and array.ndim <= 1:
        return converted.reshape([1] * len(tensor.shape))
    _input_shape(tensor, array.shape)
    return converted


def _declare_variables(frame: Frame, subgraph: Subgraph) -> list[str]:
    """Give the variables their first values. Those that are assigned again become state."""
    model, graph = frame.model, frame.region.graph
    once = [one["body"] for one in _options(subgraph, "CALL_ONCE")]
    for index in once:
        frame.call(index, (), frame.region)
    initial = set(map(model.subgraph, once))
    used = {
        name for one in {*reached(model, [subgraph])} - initial for name in _handles(one).values()
    }
    changed = {name for one in {*model.subgraphs} - initial for name in _assigned(one)}
    for name in filter((used & changed).__contains__, frame.variables):
        if (first := constant_value(frame.variables[name])) is None:
            raise UnsupportedError(f"the first value of the variable {name!r} is not a constant")
        frame.variables[name] = _declare_state(graph, name, first)
    return list(graph.state)


def _options(subgraph: Subgraph, name: str) -> list[Mapping[str, Any]]:
    return [operator.options for operator in subgraph.operators if operator.name == name]


def _handles(subgraph: Subgraph) -> dict[Tensor | None, str]:
    handles = (operator for operator in subgraph.operators if operator.name == "VAR_HANDLE")
    return {x: variable_name(operator) for operator in handles for x in operator.outputs}


def _assigned(subgraph: Subgraph) -> set[str]:
    names = _handles(subgraph)
    assignments = (one for one in subgraph.operators if one.name == "ASSIGN_VARIABLE")
    return {names[x] for one in assignments for x in one.inputs[:1] if x in names}


def _cells(subgraph: Subgraph) -> dict[str, Tensor]:
    """The tensors in which recurrent layers keep their state."""
    read = (x for operator in subgraph.operators for x in operator.inputs)
    cells = dict.fromkeys(x for x in read if x and x.is_variable)
    return {f"state_{at}": tensor for at, tensor in enumerate(cells)}


def _zeros(tensor: Tensor) -> NDArray[Any]:
    if min(tensor.shape, default=1) < 1 or np.prod(tensor.shape, dtype=float) > _MOST_STATE:
        raise UnsupportedError(f"the state {tensor.name!r} cannot have the shape {tensor.shape}")
    zero = tensor.quantization.zero_point[0] if tensor.quantization else np.int64(0)
    return np.full(tensor.shape, zero.astype(element_type(tensor).numpy))


def _declare_state(graph: Graph, name: str, first: NDArray[Any]) -> Value:
    graph.state[name], graph.defaults[name] = f"next_{name}", first
    return graph.input(name, first.shape, first.dtype)
