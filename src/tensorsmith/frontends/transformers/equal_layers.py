"""Traces only the first of equal layers, and copies its calls for the others.

PyTorch takes seconds to trace one layer with open sizes, and a decoder has dozens.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

_OF_ANY_MODULE = {*vars(torch.nn.Module()), "layer_idx"}
_PLAIN = (bool, int, float, str, tuple, list, type(None))


@torch.library.custom_op("tensorsmith::mark", mutates_args=())
def _mark(x: torch.Tensor, what: str, layer: str, like: str) -> torch.Tensor:
    return x.clone()


_mark.register_fake(lambda x, *_: torch.empty_like(x))


class _Unreadable:
    """Stands for a layer's number, since a layer that acts on that is like no other."""

    def __bool__(self, *_: Any) -> NoReturn:
        raise TypeError("a layer depends on its number")

    __eq__ = __bool__


def _described(item: Any) -> Hashable:
    if isinstance(item, dict):
        return tuple((key, _described(value)) for key, value in item.items())
    if isinstance(item, torch.nn.Module):
        return _kind(item) if next(item.parameters(), None) is None else id(item)
    return repr(item) if isinstance(item, _PLAIN) else id(item)


def _kind(layer: torch.nn.Module) -> Hashable:
    tensors = (*layer.named_parameters(), *layer.named_buffers())
    parts = [(name, type(part)) for name, part in layer.named_modules()]
    settings = (item for part in layer.modules() for item in vars(part).items())
    own = [(name, _described(value)) for name, value in settings if name not in _OF_ANY_MODULE]
    return *parts, *own, *((name, x.shape, x.dtype) for name, x in tensors)


@contextmanager
def tracing_each_kind_once(root: torch.nn.Module, count: int) -> Iterator[None]:
    """The layers are the first list of `count` modules in `root`."""
    firsts: dict[Hashable, tuple[str, Any]] = {}

    def forward(
        name: str, kind: Any, run: Callable[..., Any], x: Any, *args: Any, **kw: Any
    ) -> Any:
        others, structure = pytree.tree_flatten((args, kw))
        key = kind, str(structure), *map(_described, others)
        if key in firsts:
            return _mark(x, "again", name, firsts[key][0])
        # The arguments are kept, so that their ids stay theirs.
        firsts[key] = name, others
        return _mark(run(_mark(x, "enter", name, name), *args, **kw), "leave", name, name)

    lists = {n: x for n, x in root.named_modules() if isinstance(x, torch.nn.ModuleList)}
    path = next((name for name, layers in lists.items() if len(layers) == count), "")
    with ExitStack() as patches:
        for at, layer in enumerate(lists.get(path, ())):
            once = partial(forward, f"{path}.{at}.", _kind(layer), layer.forward)
            patches.enter_context(patch.object(layer, "forward", once))
            for part in filter(lambda part: "layer_idx" in vars(part), layer.modules()):
                patches.enter_context(patch.object(part, "layer_idx", _Unreadable()))
        yield


def write_out_layers(program: ExportedProgram) -> None:
    graph, specs = program.graph, program.graph_signature.input_specs
    weights = {x.target: node for x, node in zip(specs, graph.nodes, strict=False) if x.target}
    marks = graph.find_nodes(op="call_function", target=torch.ops.tensorsmith.mark.default)
    nodes, places = list(graph.nodes), {(mark.args[1], mark.args[2]): mark for mark in marks}
    for mark in marks:
        x, what, name, like = mark.args
        if what == "again":
            enter, leave = places["enter", like], places["leave", like]
            copies = {enter: x} | {
                weights[like + target.removeprefix(name)]: node
                for target, node in weights.items()
                if target.startswith(name)
            }
            with graph.inserting_before(mark):
                for node in nodes[nodes.index(enter) + 1 : nodes.index(leave)]:
                    copies[node] = graph.node_copy(node, lambda old: copies.get(old, old))  # noqa: B023
                    copies[node].meta["nn_module_stack"] = {"": (name.rstrip("."), "")}
            mark.update_arg(0, copies[leave.args[0]])
    for mark in marks:
        mark.replace_all_uses_with(mark.args[0])
        graph.erase_node(mark)
