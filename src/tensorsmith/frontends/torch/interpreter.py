"""Walks an FX graph, and applies the converter of each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorsmith.errors import InternalError, UnsupportedError, originating_in
from tensorsmith.frontends.torch.call import (
    COMPLEX_CONVERTERS,
    CONVERTERS,
    Call,
    Complex,
    element_type,
)
from tensorsmith.graph.graph import Value
from tensorsmith.graph.regions import Region
from tensorsmith.ir.sizes import format_shape


def label(node: torch.fx.Node) -> str:
    """The path of the module that made the call, and the call's own name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return "/".join([*paths[-1:], node.name])


def operator_name(node: torch.fx.Node) -> str:
    target: Any = node.target
    name = str(target) if hasattr(target, "namespace") else target.__name__
    return str(name).removesuffix(".default")


def _is_complex(node: torch.fx.Node) -> bool:
    examples = [*(x.meta.get("val") for x in node.all_input_nodes), *node.args]
    return any(
        x.is_complex() if isinstance(x, torch.Tensor) else isinstance(x, complex) for x in examples
    )


def _converter(node: torch.fx.Node) -> Any:
    return (COMPLEX_CONVERTERS if _is_complex(node) else CONVERTERS).get(node.target)


def refuse_unsupported(module: torch.fx.GraphModule) -> None:
    """Name all that is missing at once, so that users need not find out one attempt at a time."""
    missing: dict[str, list[str]] = {}
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if node.op == "call_function" and _converter(node) is None:
                name = operator_name(node) + (" of complex numbers" if _is_complex(node) else "")
                missing.setdefault(name, []).append(label(node))
    if missing:
        raise UnsupportedError(
            f"unsupported operators: {', '.join(map(_describe, sorted(missing.items())))}"
        )


def _describe(entry: tuple[str, list[str]]) -> str:
    name, (first, *others) = entry
    return f"{name} (at {first!r}{f' and {len(others)} more' if others else ''})"


def interpret(module: torch.fx.GraphModule, arguments: Sequence[Any], region: Region) -> list[Any]:
    """Add what `module` does with `arguments` to the graph of `region`, and give its results."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = module.get_submodule(node.target)
        elif node.op == "call_function":
            values[node] = convert(node, values.__getitem__, region)
    results = torch.fx.map_arg(module.graph.output_node().args[0], values.__getitem__)
    return list(results) if isinstance(results, Sequence) else [results]


def convert(node: torch.fx.Node, value_of: Callable[[torch.fx.Node], Any], region: Region) -> Any:
    """Add one call to the graph of `region`."""
    origin = f"{operator_name(node)} {label(node)!r}"
    with originating_in(origin), region.graph.labelled(label(node)):
        if (converter := _converter(node)) is None:
            raise UnsupportedError("the operator is not supported")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
        call = Call(node, region)
        return _conform(call, converter(call, *args, **kwargs))


def _conform(call: Call, result: Any) -> Any:
    """Give `result` the type that PyTorch worked out, and hold it to PyTorch's shape."""
    example = call.node.meta.get("val")
    if not isinstance(example, torch.Tensor) or isinstance(result, Complex):
        return result
    if result is None and not call.node.users:
        return None
    if not isinstance(result, Value):
        raise UnsupportedError("this result of the operator cannot be computed")
    if result.ndim != example.ndim or any(
        isinstance(ours, int) and isinstance(theirs, int) and ours != theirs
        for ours, theirs in zip(result.shape, example.shape, strict=True)
    ):
        raise InternalError(
            f"got shape {format_shape(result.shape)}, but PyTorch has {format_shape(example.shape)}"
        )
    return call.tensor(result, element_type(example.dtype))
