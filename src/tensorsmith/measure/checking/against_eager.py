"""Checks a .pt2 file against PyTorch's eager mode."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from tensorsmith.measure.checking.output_check import OutputCheck
from tensorsmith.measure.comparison import Arrays


class EagerCheck(OutputCheck):
    reference = "PyTorch"
    needs = (("torch", "torch"),)

    @cached_property
    def _program(self) -> Any:
        from tensorsmith.frontends.torch.exporting import load

        return load(self.path)

    def expected(self, inputs: Arrays) -> Arrays:
        import torch
        from torch.utils import _pytree as pytree
        from torch.utils.dlpack import from_dlpack

        from tensorsmith.frontends.torch.call import as_array
        from tensorsmith.frontends.torch.from_torch import output_names
        from tensorsmith.runtime.dlpack import export_array

        program, given = self._program, {name.lower(): x for name, x in inputs.items()}
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}

        def argument(spec: Any) -> Any:
            example = getattr(spec, "value", examples[spec.name])
            if not isinstance(example, torch.Tensor):
                return example
            # Placeholders are in lower case, and avoid Python's built-in names by a number.
            array = given.get(spec.name, given.get(spec.name.removesuffix("_1")))
            if array is None:
                raise self.missing(spec.name)
            return from_dlpack(export_array(array.copy())).to(example.dtype)

        specs = [x.arg for x in program.graph_signature.input_specs if x.kind.name == "USER_INPUT"]
        args, kwargs = pytree.tree_unflatten(map(argument, specs), program.call_spec.in_spec)
        module = program.module()
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        try:
            with torch.no_grad():
                leaves, structure = pytree.tree_flatten(module(*args, **kwargs))
            return {
                name: as_array(torch.as_tensor(x)).copy()
                for name, x in zip(output_names(structure), leaves, strict=True)
                if x is not None and not isinstance(x, str)
            }
        finally:
            for buffer, first in buffers:
                buffer.copy_(first)
