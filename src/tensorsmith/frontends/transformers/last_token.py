"""Leaves out the work on a prompt's tokens that only their own logits would need.

Tokens meet only through the keys and values in the cache. So whatever leads to none of those, which
is most of the last layer, is done for the last token alone.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ops.slicing import narrow
from tensorsmith.frontends.torch.call import Call
from tensorsmith.frontends.torch.interpreter import CONVERTER


def finish_last_token_alone(program: ExportedProgram, attentions: list[Node]) -> None:
    """`program` takes tokens last. Each of `attentions` takes queries, keys and values."""
    graph = program.graph
    inputs = graph.find_nodes(op="placeholder")
    of_all = {*inputs, *(x for node in attentions for x in node.args[1:3])}
    for node in reversed(graph.nodes):
        of_all.update(node.all_input_nodes if node in of_all else ())

    @cache
    def last(node: Node) -> Node:
        if node not in of_all:
            return node
        if _leading_sizes(node) != _leading_sizes(inputs[-1]):
            # Such as a size, which is worked out again from what has a token in each row.
            return node if node in inputs else graph.node_copy(node, last)
        narrowed: Node = graph.call_function(torch.narrow, (node,))
        narrowed.meta[CONVERTER] = _last_token
        return narrowed

    for node in [node for node in graph.nodes if node not in of_all]:
        with graph.inserting_before(node):
            if node in attentions:
                node.update_arg(0, last(node.all_input_nodes[0]))
            else:
                node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), last)


def _leading_sizes(node: Node) -> list[str]:
    return [str(size) for size in getattr(node.meta.get("val"), "shape", ())[:2]]


def _last_token(call: Call, x: Value) -> Any:
    return narrow(x, 1, x.shape[1] - 1, 1)
