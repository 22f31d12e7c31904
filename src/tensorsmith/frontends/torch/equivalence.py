"""Tells whether two traces of one module compute the same."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from tensorsmith.frontends.torch.assumptions import SYMBOLIC, Numbers, axes, formula
from tensorsmith.frontends.torch.call import as_array

# Given the shape that their operand has, these give the operand.
_RESHAPING = "alias clone contiguous expand reshape slice squeeze view _unsafe_view"


def computes_alike(general: ExportedProgram, special: ExportedProgram) -> bool:
    """Whether `general` makes the calls of `special`, at the sizes which that was traced for."""
    pairs = list(zip(axes(general).values(), axes(special).values(), strict=True))
    fixed = {wide: narrow for wide, narrow in pairs if wide.is_Symbol and narrow.is_Integer}
    renamed = {narrow: wide for wide, narrow in pairs if narrow.is_Symbol}
    numbering: dict[str, int] = {}
    return general.call_spec.out_spec == special.call_spec.out_spec and (
        _results(general.graph_module, _sources(general), fixed, numbering)
        == _results(special.graph_module, _sources(special), renamed, numbering)
    )


def _sources(program: ExportedProgram) -> list[Any]:
    """What tells the placeholders apart. A tensor that the code made is known by its contents."""

    def source(spec: Any) -> Any:
        if spec.kind is not InputKind.CONSTANT_TENSOR:
            return spec.target or spec.arg.name
        tensor = program.constants[spec.target]
        data = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        return tensor.shape, tensor.dtype, hash(as_array(data).tobytes())

    return [source(spec) for spec in program.graph_signature.input_specs]


def _spelled_out(node: Node) -> tuple[Any, ...]:
    """`x[:n]` is traced with no start where `n` is open, and with 0 where it is fixed."""
    if node.target is torch.ops.aten.slice.Tensor and node.args[2:3] == (None,):
        return *node.args[:2], 0, *node.args[3:]
    return node.args


def _results(
    module: GraphModule, sources: list[Any], sizes: Numbers, numbering: dict[str, int]
) -> str:
    """What `module` gives, with a number for each value. Values with one number are equal."""
    values: dict[Node, Any] = dict(
        zip(module.graph.find_nodes(op="placeholder"), sources, strict=True)
    )

    def kind(node: Any) -> list[Any]:
        example = node.meta.get("val")
        shape = (formula(size).xreplace(sizes) for size in getattr(example, "shape", ()))
        return [getattr(example, "dtype", None), *shape]

    for node in module.graph.nodes:
        if isinstance(example := node.meta.get("val"), (int, float, *SYMBOLIC)):
            values[node] = formula(example).xreplace(sizes)
        elif node.op == "get_attr":
            inner: Any = module.get_submodule(node.target)
            names = [
                f"operand {at}" for at, _ in enumerate(inner.graph.find_nodes(op="placeholder"))
            ]
            values[node] = _results(inner, names, sizes, numbering)
        elif node.op == "call_function":
            is_reshaping = getattr(node.target, "_opname", None) in _RESHAPING.split()
            if is_reshaping and kind(node) == kind(node.args[0]):
                values[node] = values[node.args[0]]
            else:
                operands = torch.fx.map_arg((_spelled_out(node), node.kwargs), values.__getitem__)
                text = repr((node.target, operands, kind(node)))
                values[node] = f"value {numbering.setdefault(text, len(numbering))}"
    return repr(torch.fx.map_arg(module.graph.output_node().args, values.__getitem__))
