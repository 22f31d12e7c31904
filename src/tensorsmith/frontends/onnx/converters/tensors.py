"""ONNX's constants, and its operators that move data."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorsmith import ops
from tensorsmith.errors import ModelError, ShapeError, UnsupportedError
from tensorsmith.frontends.onnx.node import Node, converts
from tensorsmith.ir.sizes import product, same_size
from tensorsmith.ops.validate import normal_axes

_CONSTANT_TYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@converts("Constant")
def _constant(node: Node) -> Any:
    for name, dtype in _CONSTANT_TYPES.items():
        if (value := node.attribute(name, None)) is not None:
            return node.graph.shared_constant(np.asarray(value, dtype), node.proto.output[0])
    raise UnsupportedError("only dense numeric constants are supported")


@converts("Identity")
def _identity(node: Node) -> Any:
    return node.input(0)


@converts("Reshape")
def _reshape(node: Node) -> Any:
    x, target = node.input(0), node.integers("shape", 1, since=5)
    if target is None:
        raise ModelError("the shape is missing")
    if node.attribute("allowzero", 0):
        return ops.reshape(x, target)
    if 0 in target[x.ndim :]:
        raise ShapeError(f"the shape {target} copies an axis that an input of rank {x.ndim} lacks")
    return ops.reshape(x, [size or x.shape[at] for at, size in enumerate(target)])


@converts("Flatten")
def _flatten(node: Node) -> Any:
    x, axis = node.input(0), node.attribute("axis", 1)
    if not -x.ndim <= axis <= x.ndim:
        raise ShapeError(f"axis {axis} is out of range for rank {x.ndim}")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def _squeeze(node: Node) -> Any:
    x, axes = node.input(0), node.integers("axes", 1, since=13)
    if axes is None and not all(isinstance(size, int) for size in x.shape):
        raise UnsupportedError(
            "without axes, its rank depends on open sizes", hint="pass `shapes=`"
        )
    ones = [at for at, size in enumerate(x.shape) if same_size(size, 1)]
    dropped = normal_axes(ones if axes is None else axes, x.ndim)
    return ops.reshape(x, [size for at, size in enumerate(x.shape) if at not in dropped])


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Any:
    x, axes = node.input(0), node.integers("axes", 1, since=13) or []
    added, sizes = normal_axes(axes, x.ndim + len(axes)), iter(x.shape)
    return ops.reshape(x, [1 if at in added else next(sizes) for at in range(x.ndim + len(axes))])


@converts("Transpose")
def _transpose(node: Node) -> Any:
    return ops.transpose(node.input(0), node.attribute("perm", None))


@converts("Concat")
def _concat(node: Node) -> Any:
    return ops.concatenate(
        [node.input(at) for at in range(len(node.inputs))], node.attribute("axis")
    )
