"""Brings a node of an opset before 7 to that one.

onnx.version_converter does so only for fixed sizes, refuses to broadcast along channels, and leaves
PRelu's slopes on the wrong axis. Here ranks are known, which is all that it takes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tensorsmith.common.errors import ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.ops.validate import normal_axis
from tensorsmith.frontends.onnx.node import Node

FIRST_MODERN_OPSET = 7


def upgraded(node: Node) -> Node:
    items, given = list(node.items), dict[str, Any]()
    if not node.flag("is_test", True):
        raise UnsupportedError(f"training mode is not supported in opset {node.opset}")
    match node.proto.op_type:
        case "PRelu" if node.input(1).ndim == 1 < node.input(0).ndim:
            items[1] = _aligned(node, 1)
        case _ if node.flag("broadcast") and (axis := node.attribute("axis", None)) is not None:
            items[1] = _aligned(node, axis)
        case "Cast" if node.opset < 6:
            if (name := node.attribute("to").upper()) not in onnx.TensorProto.DataType.keys():  # noqa: SIM118
                raise ModelError(f"there is no type {name!r}")
            given["to"] = onnx.TensorProto.DataType.Value(name)
        case "Concat":
            given["axis"] = node.attribute("axis", 1)
        case "Pad" if node.opset < 2:
            given["pads"] = node.attribute("paddings")
        case "Reshape" if node.opset < 5:
            items.append(node.graph.shared_constant(np.array(node.attribute("shape"), np.int64)))
        case "Tile" if node.opset < 6:
            repeats = np.ones(rank := node.input(0).ndim, np.int64)
            repeats[normal_axis(int(node.constant(2).item()), rank)] = node.constant(1).item()
            items[1:] = [node.graph.shared_constant(repeats)]
        case "Upsample":
            given["scales"] = [1.0, 1.0, *map(node.attribute, ("height_scale", "width_scale"))]
            given["mode"] = node.attribute("mode", "nearest").removeprefix("bi")
    return replace(node.with_attributes(**given), opset=FIRST_MODERN_OPSET, items=items)


def _aligned(node: Node, axis: int) -> Any:
    """The second input, shaped to start at `axis` of the first."""
    x, y = node.input(0), node.input(1)
    if (trailing := x.ndim - normal_axis(axis, x.ndim) - y.ndim) < 0:
        raise ShapeError(f"cannot broadcast {y.ndim} axes from axis {axis} of {x.ndim}")
    return ops.reshape(y, (*y.shape, *[1] * trailing))
