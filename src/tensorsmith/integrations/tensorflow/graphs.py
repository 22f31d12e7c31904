"""Puts compiled functions into a graph that already exists."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError
from tensorsmith.compiler.lang.operations import post_order


def graph_replace(targets: Any, replacements: Mapping[Any, Any]) -> Any:
    """What the tensors `targets` would be if each key of `replacements` were its value.

    The operations between the two are copied, so `targets` keep their meaning. They may be nested
    in lists and dicts, and the result is nested alike.
    """
    ends = tf.nest.flatten(targets)
    _require_replaceable(ends, replacements)
    tensors = {old.ref(): new for old, new in replacements.items()}
    copies: dict[Any, Any] = {}
    used = {end.ref() for end in ends}
    for op in _producers(ends, tensors):
        used.update(x.ref() for x in op.inputs)
        reads_change = any(x.ref() in tensors for x in op.inputs)
        if reads_change or any(earlier in copies for earlier in op.control_inputs):
            copies[op] = _copy(op, tensors, copies)
            for old, new in zip(op.outputs, copies[op].outputs, strict=True):
                tensors.setdefault(old.ref(), new)
    if unused := [old.name for old in replacements if old.ref() not in used]:
        raise ArgumentError(f"the targets do not depend on {unused[0]!r}")
    return tf.nest.pack_sequence_as(targets, [tensors.get(end.ref(), end) for end in ends])


def _require_replaceable(ends: Sequence[Any], replacements: Mapping[Any, Any]) -> None:
    everything = [*ends, *replacements, *replacements.values()]
    for tensor in everything:
        if not tf.is_symbolic_tensor(tensor):
            raise ArgumentTypeError(f"expected a tensor of a graph, got {type(tensor).__name__}")
        if tensor.graph is not everything[0].graph:
            raise ArgumentError(f"{tensor.name!r} belongs to another graph")
    for old, new in replacements.items():
        if old.dtype != new.dtype:
            raise ArgumentTypeError(
                f"{old.name!r} has dtype {old.dtype.name}, and its replacement {new.dtype.name}"
            )
        if not old.shape.is_compatible_with(new.shape):
            raise ShapeError(f"{old.name!r} has shape {old.shape}, and its replacement {new.shape}")


def _producers(ends: Sequence[Any], replaced: Collection[Any]) -> list[Any]:
    """The operations that `ends` need, short of what is replaced, each after its own needs."""

    def makers(tensors: Sequence[Any]) -> list[Any]:
        return [x.op for x in tensors if x.ref() not in replaced]

    return post_order(makers(ends), lambda op: makers(op.inputs) + op.control_inputs)


def _copy(op: Any, tensors: Mapping[Any, Any], copies: Mapping[Any, Any]) -> Any:
    if op.type.removeprefix("Ref") in ("Enter", "Exit", "NextIteration"):
        raise UnsupportedError(
            f"{op.name!r} belongs to a loop of TensorFlow 1, which cannot be copied",
            hint="build the graph after tf.compat.v1.enable_control_flow_v2()",
        )
    graph, earlier = op.graph, [copies.get(one, one) for one in op.control_inputs]
    with graph.as_default(), graph.device(op.device), graph.control_dependencies(earlier):
        copy = graph.create_op(
            op.type,
            [tensors.get(x.ref(), x) for x in op.inputs],
            [x.dtype for x in op.outputs],
            name=op.name,
            attrs=dict(op.node_def.attr),
        )
    for old, new in zip(op.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
    return copy
