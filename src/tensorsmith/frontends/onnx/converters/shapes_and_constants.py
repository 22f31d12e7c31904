"""ONNX's constants and sizes, and its operators that change a tensor's shape."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx.parser

from tensorsmith.common.errors import ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.sizing import depends_on_signs
from tensorsmith.compiler.ir.build import as_index, maximum, select
from tensorsmith.compiler.ir.expr import TRUE, Const
from tensorsmith.compiler.ir.sizes import product, same_size
from tensorsmith.compiler.ops import creation, movement
from tensorsmith.compiler.ops.validate import normal_axes, require_rank
from tensorsmith.frontends.onnx.narrow_types import Narrow, constant
from tensorsmith.frontends.onnx.node import Node, converts, maps

_CONSTANT_TYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}

# Without axes, the rank of a Squeeze depends on open sizes. Each branch knows one more of them.
_SQUEEZE_BY_CASES = """
<domain: "", opset_import: ["": 15]>
cases (x) => (y) {{
    size = Shape <start = {axis}, end = {end}> (x)
    one = Constant <value_int = 1> ()
    is_one = Equal (size, one)
    y = If (is_one) <
        then_branch = unit () => (a) {{ a = Squeeze (x) }},
        else_branch = other () => (b) {{ b = Squeeze (x) }}
    >
}}
"""


@converts("Constant")
def _constant(node: Node) -> Any:
    for name, dtype in _CONSTANT_TYPES.items():
        if (value := node.attribute(name, None)) is not None:
            return constant(node.graph, np.asarray(value, dtype), node.proto.output[0])
    raise UnsupportedError("only numeric constants are supported")


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Any:
    value = node.attribute("value", np.zeros(1, np.float32))
    if value.size != 1:
        raise ModelError(f"its value has {value.size} elements, expected one")
    if isinstance(one := constant(node.graph, value.reshape(()), "value"), Narrow):
        return Narrow(ops.broadcast_to(one.value, node.sizes(0)), one.type)
    return node.graph.call(creation.full, node.sizes(0), value.item(), value.dtype.name)


@converts("Range")
def _range(node: Node) -> Any:
    start, stop, step = map(node.scalar, range(3))
    return node.sizing.arange(start, stop, step, node.input(0).dtype)


@converts("EyeLike")
def _eye_like(node: Node) -> Any:
    x = node.input(0)
    require_rank(x, "the input", 2)
    return node.graph.call(
        creation.eye, *x.shape, node.attribute("k", 0), node.dtype("dtype", x.dtype)
    )


@converts("Identity")
def _identity(node: Node) -> Any:
    return node.items[0]


@converts("Shape")
def _shape(node: Node) -> Any:
    return node.sizing.shape(node.input(0), node.attribute("start", 0), node.attribute("end", None))


@converts("Size")
def _size(node: Node) -> Any:
    return node.graph.from_elements([product(node.input(0).shape)], (), "int64")


@converts("Reshape")
def _reshape(node: Node) -> Any:
    x, target = node.input(0), node.indices(1)
    copies = not node.attribute("allowzero", 0)
    # A zero or a -1 that arithmetic on sizes arrives at is no instruction. One from data is.
    instructions = [at for at, size in enumerate(target) if depends_on_signs(size)]
    for at, size in enumerate(target):
        if copies and at < x.ndim and (at in instructions or isinstance(size, int)):
            target[at] = node.sizing.simplify.size(select(size == 0, x.shape[at], size))
        elif copies and isinstance(size, int) and size == 0:
            raise ShapeError(f"its shape copies axis {at}, which an input of rank {x.ndim} lacks")
    if instructions and not any(isinstance(size, int) and size < 0 for size in target):
        leftovers = {at: as_index(target[at]) == -1 for at in instructions}
        count = sum(select(test, 1, 0) for test in leftovers.values())
        node.sizing.require(count <= 1, "the shape has {} sizes of -1", count)
        known = product(select(leftovers.get(at, False), 1, n) for at, n in enumerate(target))
        for at, test in leftovers.items():
            target[at] = select(test, product(x.shape) // maximum(known, 1), target[at])
    return ops.reshape(x, [n if isinstance(n, int) else node.sizing.size(n) for n in target])


@converts("Flatten")
def _flatten(node: Node) -> Any:
    x, axis = node.input(0), node.attribute("axis", 1)
    if not -x.ndim <= axis <= x.ndim:
        raise ShapeError(f"axis {axis} is out of range for rank {x.ndim}")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze")
def _squeeze(node: Node) -> Any:
    x, axes = node.input(0), node.integers("axes", 1, since=13)
    if axes:
        return movement.squeeze(x, axes)
    tests = [node.sizing.decide(as_index(size) == 1) for size in x.shape]
    if undecided := [at for at, test in enumerate(tests) if not isinstance(test, Const)]:
        return onnx.parser.parse_function(
            _SQUEEZE_BY_CASES.format(axis=undecided[0], end=undecided[0] + 1)
        )
    return movement.squeeze(x, [at for at, test in enumerate(tests) if test is TRUE])


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Any:
    x, axes = node.input(0), node.integers("axes", 1, since=13) or []
    added, sizes = normal_axes(axes, x.ndim + len(axes)), iter(x.shape)
    return ops.reshape(x, [1 if at in added else next(sizes) for at in range(x.ndim + len(axes))])


maps("Transpose", ops.transpose, perm=None)


@converts("Concat")
def _concat(node: Node) -> Any:
    parts = [node.input(at) for at in range(len(node.items))]
    # PyTorch lets an empty vector stand for no part at all, whatever the rank of the others.
    filled = [x for x in parts if not (x.ndim == 1 and same_size(x.shape[0], 0))]
    return ops.concatenate(filled or parts, node.attribute("axis"))


@converts("Expand")
def _expand(node: Node) -> Any:
    return movement.expand(node.input(0), node.sizes(1))


@converts("Tile")
def _tile(node: Node) -> Any:
    return movement.tile(node.input(0), node.sizes(1))


@converts("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: Node) -> Any:
    x, size, mode = node.input(0), node.attribute("blocksize"), node.attribute("mode", "DCR")
    require_rank(x, "the input", 4)
    if size < 1 or mode not in ("DCR", "CRD"):
        raise ModelError(f"cannot move blocks of size {size} in the mode {mode!r}")
    n, c, h, w = x.shape
    if node.proto.op_type == "SpaceToDepth":
        blocks = ops.reshape(x, (n, c, h // size, size, w // size, size))
        order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return ops.reshape(ops.transpose(blocks, order), (n, c * size**2, h // size, w // size))
    depth = c // size**2
    blocks = ops.reshape(
        x, (n, *((size, size, depth) if mode == "DCR" else (depth, size, size)), h, w)
    )
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    return ops.reshape(ops.transpose(blocks, order), (n, depth, h * size, w * size))
