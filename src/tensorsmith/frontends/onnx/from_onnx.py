"""Turns an ONNX model into a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    ModelError,
    ShapeError,
    UnknownNameError,
    UnsupportedError,
    originating_in,
)
from tensorsmith.common.files import StrPath
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.ir.sizes import format_shape
from tensorsmith.frontends.onnx import converters, validity  # noqa: F401
from tensorsmith.frontends.onnx.class_names import only_numbers
from tensorsmith.frontends.onnx.expansion import require_room
from tensorsmith.frontends.onnx.function_bodies import (
    full_name,
    is_expandable,
    opset_versions,
    standard,
)
from tensorsmith.frontends.onnx.narrow_types import NARROW_TYPES, Narrow, constant
from tensorsmith.frontends.onnx.node import CONVERTERS, ConstantNeededError, Item
from tensorsmith.frontends.onnx.reader import element_type, numpy_type, read_initializer, read_model
from tensorsmith.frontends.onnx.scopes import Scope, label, subgraphs
from tensorsmith.frontends.onnx.walker import CONTROL_FLOW, Model, Walker
from tensorsmith.frontends.plugins import PLUGIN_HINT, Plugins
from tensorsmith.frontends.size_names import is_placeholder

_NODES_LISTED = 3
# Some exporters list all their weights as inputs. Beyond this many, they are taken for that.
_MOST_DEFAULTS = 8
_BLOCKED_HINT = (
    "ONNX Runtime laid this file out for a processor that it does not name; give the original, "
    "or save it with ORT_ENABLE_EXTENDED"
)

Shapes = Mapping[str, Sequence[int | str]]


def import_onnx(
    source: StrPath | onnx.ModelProto,
    shapes: Shapes,
    constants: Mapping[str, Any],
    plugins: Plugins,
) -> Graph:
    if isinstance(source, onnx.ModelProto):
        proto, folder = source, None
    else:
        proto, folder = read_model(source), Path(source).parent
    proto, labels = only_numbers(proto)
    model = Model(folder, {(f.domain, f.name, f.overload): f for f in proto.functions}, plugins)
    opsets = opset_versions(proto.opset_import) or {"": 1}
    validity.check_opset(opsets.get("", validity.OLDEST_OPSET))
    validity.check_ir_version(proto.ir_version)
    _refuse_unsupported(proto.graph, model, opsets)
    require_room(model.expansion.size(proto.graph) - len(proto.graph.node))
    scope = Scope(proto.graph, opsets)
    if unknown := {*shapes, *constants} - set(scope.inputs):
        required = (repr(name) for name in scope.inputs if name not in scope.initializers)
        hint = f"the inputs are {', '.join(required)}"
        raise UnknownNameError(f"there is no input {min(unknown)!r}", hint=hint)
    if both := shapes.keys() & constants.keys():
        raise ArgumentError(f"the input {min(both)!r} is in both `shapes` and `constants`")
    optional = {name for name in scope.inputs if name in scope.initializers}
    optional -= {x.name for x in proto.graph.input if x.type.tensor_type.elem_type in NARROW_TYPES}
    if proto.ir_version < 4 or len(optional) > _MOST_DEFAULTS:
        optional &= shapes.keys()
    while True:
        try:
            graph = _import(proto, model, scope, shapes, constants, optional)
            graph.labels = labels
            return graph
        except ConstantNeededError as error:
            # A default that decides a rank or an axis cannot be overridden after all.
            if optional.isdisjoint(error.inputs):
                raise
            optional -= set(error.inputs)


def _import(
    proto: onnx.ModelProto,
    model: Model,
    scope: Scope,
    shapes: Shapes,
    constants: Mapping[str, Any],
    optional: set[str],
) -> Graph:
    graph = Graph()
    graph.metadata = {entry.key: entry.value for entry in proto.metadata_props}
    inputs: dict[str, Item] = {}
    apart = _sizes_of_others(proto.graph, scope, {*shapes, *constants, *scope.initializers})
    for info in sorted(proto.graph.input, key=lambda info: info.name in optional):
        name, kind = info.name, info.type.tensor_type
        with originating_in(f"input {name!r}"):
            if name in constants:
                inputs[name] = constant(graph, typed_constant(info, constants[name]), name)
            elif name in optional:
                data = read_initializer(scope.initializers[name], model.folder)
                given = shapes.get(name, None if kind.HasField("shape") else data.shape)
                inputs[name] = graph.input(name, _input_shape(info, given), data.dtype)
                graph.defaults[name] = _fitting(data, graph.inputs[-1].shape)
            elif name not in scope.initializers:
                loose = apart.get(name, {})
                declared = _input_shape(info, shapes.get(name))
                shape = [None if at in loose else size for at, size in enumerate(declared)]
                narrow = NARROW_TYPES.get(kind.elem_type)
                x = graph.input(
                    name, shape, narrow.outside if narrow else element_type(kind.elem_type)
                )
                inputs[name] = narrow.from_bits(x) if narrow else x
    named = {value.name: value for value in graph.inputs}
    for name, loose in apart.items():
        shared = {at: named[other].shape[axis] for at, (other, axis) in loose.items()}
        sizes = enumerate(named[name].shape)
        model.late_shapes[scope, name] = tuple(shared.get(at, size) for at, size in sizes)
    results = Walker(model, Region(graph)).run(scope, inputs)
    for name, result in dict(zip(scope.outputs, results, strict=True)).items():
        graph.output(name, _as_output(name, result))
    return graph


def _sizes_of_others(
    graph: onnx.GraphProto, scope: Scope, settled: set[str]
) -> dict[str, dict[int, tuple[str, int]]]:
    """Callers pass a dummy for an input that only one side of a branch reads, such as a merged
    decoder's cache. For each such input: the axes named as those of others, and which those are."""
    sometimes = scope.read_on_one_side()
    named = [
        (info.name, axis, size)
        for info in graph.input
        if info.name not in settled and info.type.tensor_type.elem_type not in NARROW_TYPES
        for axis, size in enumerate(map(declared_size, info.type.tensor_type.shape.dim))
        if isinstance(size, str)
    ]
    owners = {size: (name, axis) for name, axis, size in named if name not in sometimes}
    found: dict[str, dict[int, tuple[str, int]]] = {}
    for name, axis, size in named:
        if name in sometimes and size in owners:
            found.setdefault(name, {})[axis] = owners[size]
    return found


def _as_output(name: str, item: Item) -> Any:
    if isinstance(item, Narrow):
        if item.value.is_constant:
            raise UnsupportedError(f"the output {name!r} is a constant of type {item.type.name}")
        return ops.bitcast(item.type.to_bits(item.value), item.type.outside)
    if not isinstance(item, Value):
        raise UnsupportedError(f"the output {name!r} is not a tensor")
    return item


def typed_constant(info: onnx.ValueInfoProto, given: Any) -> NDArray[Any]:
    """`given` in the type of the input, unless converting would change it beyond rounding."""
    kind, array = info.type.tensor_type, np.asarray(given)
    dtype = numpy_type(kind.elem_type)
    if array.dtype.kind not in "biuf" and array.dtype != dtype:
        raise ArgumentTypeError(f"its constant must hold numbers, got {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if "float" not in dtype.name and not np.array_equal(converted, array):
        raise ArgumentTypeError(f"its constant has values that {dtype} cannot hold")
    if not kind.HasField("shape"):
        return converted
    declared = _input_shape(info, None)
    # One number may stand for a tensor of one element, whatever its rank.
    if array.size == 1 and array.ndim <= 1:
        converted = converted.reshape([1] * len(declared))
    return _fitting(converted, declared)


def _fitting(array: NDArray[Any], shape: Sequence[object]) -> NDArray[Any]:
    pairs = zip(shape, array.shape, strict=False)
    if len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
        shown = format_shape("?" if size is None else size for size in shape)
        raise ShapeError(f"its value has shape {format_shape(array.shape)}, expected {shown}")
    return array


def _refuse_unsupported(graph: onnx.GraphProto, model: Model, opsets: dict[str, int]) -> None:
    """Name all that is missing at once, so that users need not find out one attempt at a time."""
    missing: dict[str, list[str]] = {}
    bodies, called = [(graph.node, opsets)], set()
    for nodes, versions in bodies:
        for node in nodes:
            name, domain = full_name(node), standard(node.domain)
            bodies += [(inner.node, versions) for inner in subgraphs(node)]
            if function := model.local_function(node):
                if (name, node.overload) not in called:
                    called.add((name, node.overload))
                    own = opset_versions(function.opset_import)
                    if "" in own:
                        with originating_in(f"the function {name}"):
                            validity.check_opset(own[""])
                    bodies.append((function.node, opsets | own))
            elif name not in CONVERTERS and name not in CONTROL_FLOW:
                is_known = is_expandable(node.op_type, versions.get(domain, 1), domain)
                if not is_known and not model.plugins.find(domain, node.op_type):
                    missing.setdefault(name, []).append(repr(label(node)))
            elif domain not in versions and not domain:
                raise ModelError(f"the model uses {name} but imports no opset for it")

    def describe(name: str) -> str:
        nodes, more = missing[name][:_NODES_LISTED], len(missing[name]) - _NODES_LISTED
        return f"{name} (at {', '.join(nodes)}{f' and {more} more' if more > 0 else ''})"

    if missing:
        is_blocked = any(name.startswith("com.microsoft.nchwc.") for name in missing)
        hint = _BLOCKED_HINT if is_blocked else PLUGIN_HINT
        listed = ", ".join(map(describe, sorted(missing)))
        raise UnsupportedError(f"unsupported operators: {listed}", hint=hint)


def _input_shape(
    info: onnx.ValueInfoProto, given: Sequence[int | str] | None
) -> Sequence[int | str | None]:
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError("it is not a tensor")
    if not info.type.tensor_type.HasField("shape"):
        if given is None:
            raise ShapeError("the model does not give its rank", hint="pass `shapes=` or --shape")
        return given
    declared = list(map(declared_size, info.type.tensor_type.shape.dim))
    if given is None:
        return declared
    if len(given) != len(declared):
        shown = format_shape("?" if size is None else size for size in declared)
        raise ShapeError(
            f"the shape {format_shape(given)} does not have the rank of the model's {shown}"
        )
    return given


def declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """None is a size that is open and independent of all others."""
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return None if is_placeholder(dim.dim_param) else str(dim.dim_param)
