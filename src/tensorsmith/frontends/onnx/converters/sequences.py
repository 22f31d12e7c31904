"""ONNX's sequences and optionals, which are resolved while importing."""

from __future__ import annotations

from typing import Any

from tensorsmith.common.errors import BoundsError, ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.ops import movement, slicing
from tensorsmith.compiler.ops.validate import normal_axis
from tensorsmith.frontends.onnx.converters.parts import split
from tensorsmith.frontends.onnx.loop_and_scan import MOST_UNROLLED
from tensorsmith.frontends.onnx.node import Node, TensorList, converts


def _position(node: Node, at: int, default: int, *, may_append: bool = False) -> int:
    given, length = node.integers("position", at, since=0), len(node.sequence(0))
    position = given[0] if given else default
    if not -length <= position < length + may_append:
        raise BoundsError(f"position {position} is out of range for {length} tensors")
    return position + length if position < 0 else position


@converts("SequenceEmpty", "SequenceConstruct")
def _construct(node: Node) -> Any:
    return TensorList(tuple(map(node.input, range(len(node.items)))))


@converts("SequenceLength")
def _length(node: Node) -> Any:
    return node.graph.from_elements([len(node.sequence(0))], (), "int64")


@converts("SequenceAt")
def _at(node: Node) -> Any:
    return node.sequence(0)[_position(node, 1, 0)]


@converts("SequenceInsert")
def _insert(node: Node) -> Any:
    items = node.sequence(0)
    at = _position(node, 2, len(items), may_append=True)
    return TensorList((*items[:at], node.input(1), *items[at:]))


@converts("SequenceErase")
def _erase(node: Node) -> Any:
    items, at = node.sequence(0), _position(node, 1, -1)
    return TensorList(items[:at] + items[at + 1 :])


@converts("ConcatFromSequence")
def _concat(node: Node) -> Any:
    if not node.sequence(0):
        raise ShapeError("the sequence is empty")
    join = movement.stack if node.attribute("new_axis", 0) else ops.concatenate
    return join(node.sequence(0), node.attribute("axis"))


@converts("SplitToSequence")
def _split(node: Node) -> Any:
    x, sizes = node.input(0), node.optional(1)
    axis = normal_axis(node.attribute("axis", 0), x.ndim)
    if sizes and sizes.ndim:
        return TensorList(tuple(split(node, x, axis, node.sizes(1))))
    whole, (each,) = x.shape[axis], node.integers("split", 1, since=0) or [1]
    if each < 1:
        raise ModelError(f"cannot split into parts of size {each}")
    if not isinstance(whole, int) or whole > each * MOST_UNROLLED:
        raise UnsupportedError(
            f"a sequence must have a fixed length, up to {MOST_UNROLLED}",
            hint="fix open sizes with `shapes=`",
        )
    if not sizes and not node.attribute("keepdims", 1):
        return TensorList(tuple(slicing.take_one(x, at, axis) for at in range(whole)))
    lengths = [min(each, whole - start) for start in range(0, whole, each)]
    return TensorList(tuple(split(node, x, axis, lengths)))


@converts("Optional")
def _optional(node: Node) -> Any:
    return node.items[0] if node.items else None


@converts("OptionalHasElement")
def _has_element(node: Node) -> Any:
    return node.graph.from_elements([any(item is not None for item in node.items)], (), "bool")


@converts("OptionalGetElement")
def _get_element(node: Node) -> Any:
    if node.items[0] is None:
        raise ShapeError("the optional is empty")
    return node.items[0]
