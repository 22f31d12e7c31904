"""ONNX's Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from tensorsmith.common.errors import ModelError, ShapeError, UnsupportedError
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import as_condition
from tensorsmith.compiler.ir.expr import TRUE, Dim, Var
from tensorsmith.compiler.ir.sizes import product, same_size
from tensorsmith.compiler.ops import movement, slicing
from tensorsmith.compiler.ops.validate import normal_axis, require_rank
from tensorsmith.frontends.onnx.node import Item, Node

MOST_UNROLLED = 1024


class Body(Protocol):
    def __call__(self, region: Region, items: Sequence[Item], trips: int = 1) -> list[Item]:
        """Import the node's subgraph into `region`, as one of `trips`, and give its outputs."""


def _loop(node: Node, body: Body) -> Sequence[Item]:
    limit = node.indices(0) if node.optional(0) else [None]
    if len(limit) != 1:
        raise ModelError(f"the trip count has {len(limit)} elements, expected one")
    initial = node.items[2:]
    begins = node.sizing.decide(as_condition(node.scalar(1))) if node.optional(1) else TRUE
    if len(node.attribute("body").output) <= len(initial):
        raise ModelError("its body must give a condition and each carried value")
    if not all(isinstance(item, Value) for item in initial):
        return _unroll(node, body, limit[0], begins is TRUE)

    def trip(region: Region, counter: Var, carried: list[Value]) -> tuple[list[Value], Value]:
        again, *results = _only_tensors(
            body(region, [*_loop_inputs(node, region, counter), *carried])
        )
        if not same_size(product(again.shape), 1):
            raise ShapeError("the condition that its body gives must have one element")
        return results, again

    return node.region.loop(limit[0], begins, _only_tensors(initial), trip)


def _loop_inputs(node: Node, region: Region, counter: Dim) -> list[Value]:
    """The number of the trip and the condition, in the ranks that the body declares."""
    declared = [*node.attribute("body").input, None, None]
    shapes = [(1,) * len(x.type.tensor_type.shape.dim) if x else () for x in declared[:2]]
    make = region.graph.from_elements
    return [make([counter], shapes[0], "int64"), make([True], shapes[1], "bool")]


def _unroll(node: Node, body: Body, limit: Dim | None, begins: bool) -> list[Item]:
    """A loop that carries a sequence runs at import, since the library has only tensors."""
    refusal = UnsupportedError(
        f"a loop that carries a sequence must make a fixed number of trips, up to {MOST_UNROLLED}",
        hint="fix what decides it with `shapes=` or `constants=`",
    )
    if not begins or not isinstance(limit, int) or not 0 < limit <= MOST_UNROLLED:
        raise refusal
    carried, rows = node.items[2:], []
    for counter in range(limit):
        inputs = [*_loop_inputs(node, node.region, counter), *carried]
        again, *results = body(node.region, inputs, limit)
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(_only_tensors(row))
        (going,) = node.sizing.scalars(_only_tensors([again])[0])
        if not isinstance(going, bool):
            raise refusal
        if not going:
            break
    return [*carried, *map(movement.stack, zip(*rows, strict=True))]


def _scan(node: Node, body: Body) -> Sequence[Item]:
    if node.opset < 9:
        return _batched_scan(node, body)
    values = _only_tensors(node.items)
    states = _count_states(node, values)
    scanned = len(values) - states
    stacked = len(node.attribute("body").output) - states
    axes = _per_tensor(node, "scan_input_axes", scanned)
    sequences = [_move_axis(x, axis, 0) for x, axis in zip(values[states:], axes, strict=True)]
    backward = _per_tensor(node, "scan_input_directions", scanned)
    results = _scan_rows(node.region, body, values[:states], sequences, backward)
    axes = _per_tensor(node, "scan_output_axes", stacked)
    flips = _per_tensor(node, "scan_output_directions", stacked)
    stacks = [
        _move_axis(slicing.flip(x, [0]) if flip else x, 0, axis)
        for x, axis, flip in zip(results[states:], axes, flips, strict=True)
    ]
    return [*results[:states], *stacks]


def _batched_scan(node: Node, body: Body) -> Sequence[Item]:
    """In opset 8, every tensor has a leading axis of independent scans."""
    if node.optional(0):
        raise UnsupportedError("sequence_lens is not supported")
    values = _only_tensors(node.items[1:])
    states = _count_states(node, values)
    backward = _per_tensor(node, "directions", len(values) - states)

    def one(region: Region, items: Sequence[Item], trips: int = 1) -> list[Item]:
        rows = _only_tensors(items)
        return [*_scan_rows(region, body, rows[:states], rows[states:], backward)]

    return _scan_rows(node.region, one, [], values, [0] * len(values))


def _scan_rows(
    region: Region, body: Body, states: list[Value], sequences: list[Value], backward: list[int]
) -> list[Value]:
    for x in sequences:
        require_rank(x, "a scanned input", 1, float("inf"))
        length, found = sequences[0].shape[0], x.shape[0]
        region.sizing.require(found == length, "cannot scan lengths {} and {}", length, found)

    def trip(inner: Region, counter: Var, carried: list[Value]) -> tuple[list[Value], None]:
        rows = [
            slicing.take_one(inner.capture(x), length - 1 - counter if reverse else counter, 0)
            for x, reverse in zip(sequences, backward, strict=True)
        ]
        return _only_tensors(body(inner, [*carried, *rows])), None

    return region.loop(length, TRUE, states, trip)


def _count_states(node: Node, values: Sequence[Value]) -> int:
    states: int = len(values) - node.attribute("num_scan_inputs")
    if not 0 <= states < len(values) or len(node.attribute("body").output) < states:
        raise ModelError("num_scan_inputs does not fit its inputs and its body")
    return states


def _per_tensor(node: Node, name: str, count: int) -> list[int]:
    values: list[int] = node.attribute(name, None) or [0] * count
    if len(values) != count:
        raise ModelError(f"{name} has {len(values)} elements, expected {count}")
    return values


def _move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.ndim))
    moved = order.pop(normal_axis(source, x.ndim))
    order.insert(normal_axis(destination, x.ndim), moved)
    return x if order == sorted(order) else movement.transpose(x, order)


def _only_tensors(items: Sequence[Item]) -> list[Value]:
    if not all(isinstance(item, Value) for item in items):
        raise UnsupportedError("it can carry and stack only tensors, and none of a narrow type")
    return [item for item in items if isinstance(item, Value)]


CONVERTERS = {"Loop": _loop, "Scan": _scan}
