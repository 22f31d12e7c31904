"""Reads the structure of an ONNX model, and makes copies that show what happens inside it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from typing import Any

import onnx

from tensorsmith.frontends.onnx.scopes import subgraphs
from tensorsmith.measure.comparison import Arrays


def attribute(node: onnx.NodeProto, name: str, default: object = None) -> object:
    found = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)


def required_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in weights]


def implied_sizes(model: onnx.ModelProto) -> dict[str, int]:
    """Named sizes that can have only one value. Some decoders leave the width of a head open."""
    infos = (*model.graph.input, *model.graph.value_info)
    last = {x.name: dim for x in infos for dim in x.type.tensor_type.shape.dim[-1:]}
    sizes = {}
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention" and node.input[3] in last:
            name, joined = last[node.input[3]].dim_param, last.get(node.output[0])
            if name and joined and joined.dim_value:
                sizes[name] = joined.dim_value // int(str(attribute(node, "num_heads")))
    return sizes


def nested(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """`nodes`, and those in their branches and bodies."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def reads(node: onnx.NodeProto) -> set[str]:
    """The tensors that `node` uses, counting those that its subgraphs capture."""
    return {name for inner in nested([node]) for name in inner.input if name}


def downstream(model: onnx.ModelProto, names: Collection[str]) -> set[str]:
    """`names` and every tensor whose contents depend on one of them."""
    reached = set(names)
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and reads(node) & reached:
            reached.update(node.output)
    return reached


def exposing(model: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    """A copy of `model` whose outputs are the tensors `names`."""
    result = deepcopy(model)
    del result.graph.output[:]
    del result.graph.value_info[:]
    result.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return result


def with_branches_taken(model: onnx.ModelProto, conditions: Arrays) -> onnx.ModelProto:
    """A copy in which each If on one of `conditions` is replaced by the side that it takes."""
    result, nodes = deepcopy(model), []
    for node in model.graph.node:
        if node.op_type != "If" or node.input[0] not in conditions:
            nodes.append(node)
            continue
        side: Any = attribute(node, "then_branch" if conditions[node.input[0]] else "else_branch")
        result.graph.initializer.extend(side.initializer)
        names = [(x.name, name) for x, name in zip(side.output, node.output, strict=True)]
        nodes += side.node
        nodes += [onnx.helper.make_node("Identity", [a], [b]) for a, b in names if a != b]
    del result.graph.node[:]
    result.graph.node.extend(nodes)
    return result


def pin(model: onnx.ModelProto, values: Arrays) -> Arrays:
    """Make the users of each tensor in `values` read a new input instead. Returns those inputs."""
    renamed = {name: f"{name} (from the reference)" for name in values}
    for node in nested(model.graph.node):
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for name, array in values.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        info = onnx.helper.make_tensor_value_info(renamed[name], kind, array.shape)
        model.graph.input.append(info)
    return {renamed[name]: array for name, array in values.items()}
