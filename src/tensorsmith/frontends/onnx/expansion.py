"""Limits the nodes that a model expands to, and sees an excess coming before the work is done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import onnx

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler.graph.control_flow import MOST_NESTING

MOST_NODES = 1_000_000
_MOST_DEPTH = 2 * MOST_NESTING

FunctionKey: TypeAlias = tuple[str, str, str]
# The size of a body depends on the graphs that its function is given. So it is a number of nodes,
# under the name "", and for each attribute of the function a number of copies.
_Size: TypeAlias = Counter[str]


def require_depth(depth: int) -> None:
    if depth > _MOST_DEPTH:
        raise UnsupportedError(f"functions are nested more than {_MOST_DEPTH} deep")


def require_room(nodes: int) -> None:
    if nodes > MOST_NODES:
        raise UnsupportedError(f"the model expands to over {MOST_NODES:,} nodes")


class Expansion:
    """`spent` is the number of nodes so far."""

    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self.spent = 0
        self._functions = functions
        self._sizes: dict[FunctionKey, _Size] = {}

    def spend(self, nodes: int) -> None:
        self.spent += nodes
        require_room(self.spent)

    def size(self, graph: onnx.GraphProto) -> int:
        """The nodes of `graph`, of its subgraphs, and of the model's functions at each call."""
        return self._body(graph.node, 0)[""]

    def _body(self, nodes: Iterable[onnx.NodeProto], depth: int) -> _Size:
        require_depth(depth)
        size = _Size()
        for node in nodes:
            size[""] += 1
            given = {one.name: self._attribute(one, depth) for one in node.attribute}
            for part in given.values():
                size.update(part)
            if (key := (node.domain, node.op_type, node.overload)) in self._functions:
                size.update(self._call(key, given, depth))
        return size

    def _attribute(self, attribute: onnx.AttributeProto, depth: int) -> _Size:
        if attribute.ref_attr_name:
            return _Size({attribute.ref_attr_name: 1})
        return self._body(attribute.g.node, depth + 1) if attribute.HasField("g") else _Size()

    def _call(self, key: FunctionKey, given: Mapping[str, _Size], depth: int) -> _Size:
        if key not in self._sizes:
            function = self._functions[key]
            self._sizes[key] = body = self._body(function.node, depth + 1)
            # A default counts as if it were always taken.
            for default in function.attribute_proto:
                body[""] += body[default.name] * self._attribute(default, depth + 1)[""]
        size = _Size({"": self._sizes[key][""]})
        for name, part in given.items():
            size.update({term: count * self._sizes[key][name] for term, count in part.items()})
        return size
