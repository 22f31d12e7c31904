"""Groups nodes into kernels: at most one anchor, its elementwise epilogue, and the views they read."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorsmith.graph.graph import Graph, Node, Value
from tensorsmith.graph.layout import Layouts
from tensorsmith.graph.patterns import pattern, reads_in_place
from tensorsmith.graph.rewrite import users
from tensorsmith.lang.define import placeholder
from tensorsmith.lang.tensor import Tensor
from tensorsmith.ops.movement import copy, transpose

# Bounds the depth of one kernel's expressions. Longer chains gain nothing more from fusion.
_MOST_NODES = 32


@dataclass(eq=False)
class Group:
    """Nodes that run as one kernel, producers first. Only the outputs of the last are stored.

    An alias needs no kernel: its one node gives its operand's bytes another shape.
    """

    nodes: list[Node] = field(default_factory=list)
    anchor: Node | None = None
    is_alias: bool = False

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.nodes[-1].outputs

    @property
    def inputs(self) -> list[Value]:
        inner = {value for node in self.nodes for value in node.outputs}
        return list(dict.fromkeys(v for node in self.nodes for v in node.inputs if v not in inner))

    def define(self, layouts: Layouts) -> tuple[list[Tensor], list[Tensor]]:
        """The kernel as one tensor expression, from stored inputs to stored outputs."""
        stored: list[Tensor] = []
        tensors: dict[Value, Tensor] = {}
        for value in self.inputs:
            name = "weight" if value.data is not None else "input"
            stored.append(placeholder(layouts.stored(value, value.shape), value.dtype, name))
            order = layouts.order(value)
            tensors[value] = _permuted(stored[-1], [order.index(at) for at in range(value.ndim)])
        for node in self.nodes:
            arguments = node.operator.with_operands(
                node.arguments, [tensors[v] for v in node.inputs]
            )
            result = node.operator.function(**arguments)
            tensors.update(
                zip(node.outputs, result if node.definition.is_tuple else [result], strict=True)
            )
        results: list[Tensor] = []
        for value in self.outputs:
            result = _permuted(tensors[value], list(layouts.order(value)))
            results.append(copy(result) if result in stored or result in results else result)
        return stored, results


def _permuted(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor if order == sorted(order) else transpose(tensor, order)  # type: ignore[no-any-return]


def fuse(graph: Graph, layouts: Layouts) -> list[Group]:
    """The groups in running order. Consumers are placed first, and producers join them."""
    readers = users(graph)
    groups: list[Group] = []
    homes: dict[Node, list[Group]] = {}
    for node in reversed(graph.nodes):
        consumers = [user for value in node.outputs for user in readers.get(value, ())]
        inner = [user for user in consumers if user is not None]
        hosts = list(dict.fromkeys(group for user in inner for group in homes[user]))
        hidden = len(inner) == len(consumers)
        if hidden and layouts.is_alias(node):
            hosts = [Group(is_alias=True)]
            groups += hosts
        elif not (hidden and _can_join(node, inner, hosts)):
            hosts = [Group()]
            groups += hosts
        homes[node] = hosts
        for group in hosts:
            group.nodes.insert(0, node)
            if pattern(node).formula is None:
                group.anchor = node
    return groups[::-1]


def _can_join(node: Node, consumers: list[Node], hosts: list[Group]) -> bool:
    if len(node.outputs) != 1 or node.subgraphs or pattern(node).is_opaque:
        return False
    if any(group.is_alias or len(group.nodes) >= _MOST_NODES for group in hosts):
        return False
    if any(user.subgraphs or pattern(user).is_opaque for user in consumers):
        return False
    if pattern(node).view is not None:
        # Views are repeated in every kernel that reads them, but a reduction takes only cheap ones.
        elementwise = all(
            pattern(user).formula and pattern(user).view is None for user in consumers
        )
        return pattern(node).is_strided_view or elementwise or not any(g.anchor for g in hosts)
    (value,) = node.outputs
    in_place = all(reads_in_place(u, value) and pattern(u).view is None for u in consumers)
    return len(hosts) == 1 and in_place and not (pattern(node).formula is None and hosts[0].anchor)
