"""The names of an ONNX graph or function: who defines each, and in what order its nodes can run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx

from tensorsmith.common.errors import ModelError, UnsupportedError, originating_in
from tensorsmith.compiler.graph.control_flow import MOST_NESTING


def label(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def origin(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {label(node)!r}"


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


class Scope:
    """One use of a graph or function. Names that it does not define are those of `outer`.

    `nodes` are those that the outputs need, in running order. `last_use` gives the position of the
    last that reads a name, or `len(nodes)` for an output.
    """

    def __init__(
        self,
        body: onnx.GraphProto | onnx.FunctionProto,
        opsets: Mapping[str, int],
        outer: Scope | None = None,
        prefix: str = "",
    ) -> None:
        self.opsets = opsets
        self.outer = outer
        self.prefix = prefix
        self.inputs, self.outputs = _names(body.input), _names(body.output)
        self.declared_ranks = {
            info.name: len(info.type.tensor_type.shape.dim)
            for info in (body.output if isinstance(body, onnx.GraphProto) else ())
            if info.type.tensor_type.HasField("shape")
        }
        self.initializers = _initializers(body)
        self._defined = {*self.inputs, *self.initializers}
        nodes = list(body.node)
        producers: dict[str, int] = {}
        for at, node in enumerate(nodes):
            for name in filter(None, node.output):
                if name in self._defined:
                    with originating_in(origin(node)):
                        raise ModelError(f"the tensor {name!r} is defined twice")
                self._defined.add(name)
                producers[name] = at
        reads = [_reads(node) for node in nodes]
        for node, names in zip(nodes, reads, strict=True):
            with originating_in(origin(node)):
                for name in names:
                    self.owner(name)
        sources = [[producers[name] for name in names if name in producers] for names in reads]
        needed = {producers[name] for name in self.outputs if name in producers}
        order = _running_order(nodes, sources)
        for at in reversed(order):
            needed.update(sources[at] if at in needed else ())
        order = [at for at in order if at in needed]
        self.nodes = [nodes[at] for at in order]
        self.last_use = {name: place for place, at in enumerate(order) for name in reads[at]}
        self.last_use.update(dict.fromkeys(self.outputs, len(order)))

    def read_on_one_side(self) -> set[str]:
        """The names that nothing reads but one side of an If."""
        always, sometimes = set(self.outputs), set[str]()
        for node in self.nodes:
            sides = subgraphs(node) if node.op_type == "If" else []
            reads = [set(_captures(node, side, 0)) for side in sides] or [set(_reads(node))]
            always.update(node.input, set.intersection(*reads))
            sometimes.update(*reads)
        return sometimes - always

    def owner(self, name: str) -> Scope:
        """The scope that defines `name`."""
        if name in self._defined:
            return self
        if self.outer is None:
            raise ModelError(f"nothing defines the tensor {name!r}")
        return self.outer.owner(name)


def _names(entries: Sequence[str | onnx.ValueInfoProto]) -> list[str]:
    return [entry if isinstance(entry, str) else entry.name for entry in entries]


def _initializers(
    body: onnx.GraphProto | onnx.FunctionProto,
) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    if isinstance(body, onnx.FunctionProto):
        return {}
    sparse = {tensor.values.name: tensor for tensor in body.sparse_initializer}
    return {**{tensor.name: tensor for tensor in body.initializer}, **sparse}


def _reads(node: onnx.NodeProto, depth: int = 0) -> list[str]:
    """The names that `node` takes from outside, also in its subgraphs."""
    captured = (name for graph in subgraphs(node) for name in _captures(node, graph, depth))
    return [*filter(None, node.input), *captured]


def _captures(node: onnx.NodeProto, graph: onnx.GraphProto, depth: int) -> list[str]:
    if depth >= MOST_NESTING:
        with originating_in(origin(node)):
            raise UnsupportedError(f"control flow is nested more than {MOST_NESTING} deep")
    own = {*_names(graph.input), *_initializers(graph)}
    own.update(name for inner in graph.node for name in inner.output)
    used = [name for inner in graph.node for name in _reads(inner, depth + 1)]
    return [name for name in (*used, *_names(graph.output)) if name not in own]


def _running_order(nodes: Sequence[onnx.NodeProto], sources: Sequence[Sequence[int]]) -> list[int]:
    """Each position after its `sources`. Nodes that are in order already stay so."""
    done: dict[int, None] = {}
    for root in range(len(nodes)):
        path: dict[int, Iterator[int]] = {} if root in done else {root: iter(sources[root])}
        while path:
            at = next(reversed(path))
            source = next((source for source in path[at] if source not in done), None)
            if source is None:
                done[path.popitem()[0]] = None
            elif source in path:
                with originating_in(origin(nodes[source])):
                    raise ModelError("it is part of a cycle: it needs its own output")
            else:
                path[source] = iter(sources[source])
    return list(done)
