"""A C++ plugin as an operator of graphs: a kernel that is one call into the plugin's object."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorsmith.common.errors import (
    ArgumentTypeError,
    ShapeError,
    UnsupportedError,
    originating_in,
)
from tensorsmith.compiler.codegen.toolchain import Toolchain
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.graph.sizing import Sizing
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.dtype import INT64
from tensorsmith.compiler.lang.loops import Loops
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.ops.operator import Operator
from tensorsmith.frontends.plugins import Attributes, Plugin, Results
from tensorsmith.plugins.glue import cuda_name, entry_name
from tensorsmith.plugins.inference import Inferred, Type, flatten, infer, request
from tensorsmith.plugins.package import Package
from tensorsmith.plugins.spec import Spec


class CompiledPlugin(Plugin):
    """It is also the foreign code that its kernels call."""

    def __init__(self, package: Package, spec: Spec) -> None:
        self.name = spec.name
        self._package, self._spec = package, spec

        def compute(
            inputs: Sequence[Tensor], attributes: Sequence[Any], types: Sequence[Type], variant: int
        ) -> tuple[Tensor, ...]:
            loops, entry = Loops(spec.name), entry_name(package.prefix, spec, variant)
            outputs = [loops.output(shape, dtype) for dtype, shape in types]
            loops.call_packed(entry, *inputs, *outputs, *flatten(attributes), _code=self)
            results = loops.finish()
            return results if isinstance(results, tuple) else (results,)

        def infer_output(arguments: Sequence[Any], length: int) -> Any:
            loops, entry = Loops("infer_output"), entry_name(package.prefix, spec)
            loops.call_packed(entry, *arguments, loops.output((length,), INT64), _code=self)
            return loops.finish()

        compute.__name__ = spec.name
        self._compute, self._infer_output = Operator(compute), Operator(infer_output)

    def check_attributes(self, attributes: Attributes) -> None:
        self._spec.bind(attributes)

    def apply(self, sizing: Sizing, inputs: Sequence[Value], attributes: Attributes) -> Results:
        values = self._spec.bind(attributes)
        given = [(x.dtype, x.shape) for x in inputs]
        with originating_in(self.name):
            self._check_inputs(given)
            inferred = infer(self._package, self._spec, given, values)
            variant = self._variant([*given, *inferred])
        types = self._measured(sizing, inferred, request(given, values, is_runtime=True))
        return tuple(sizing.graph.call(self._compute, inputs, values, types, variant))

    def on_cuda(self, name: str) -> str | None:
        infers = name == entry_name(self._package.prefix, self._spec)
        return None if infers or "cuda_compute" not in self._spec.externs else cuda_name(name)

    def objects(self, toolchain: Toolchain) -> list[Path]:
        return [self._package.object_for(toolchain, self._device(toolchain))]

    def libraries(self, toolchain: Toolchain) -> list[Path]:
        return self._package.libraries_for(toolchain, self._device(toolchain))

    def _device(self, toolchain: Toolchain) -> str:
        """A GPU's library calls `cpu_compute` on copies, where it has nothing better."""
        if toolchain.target.kind == "cuda" and "cuda_compute" in self._spec.externs:
            return "cuda"
        if "cpu_compute" not in self._spec.externs:
            raise UnsupportedError(
                f"the plugin {self.name} has no cpu_compute", hint="compile with `--target cuda`"
            )
        return "cpu"

    def _check_inputs(self, given: Sequence[Type]) -> None:
        wanted = self._spec.inputs
        if len(given) != len(wanted):
            names = ", ".join(tensor.name for tensor in wanted)
            raise ArgumentTypeError(f"it takes {len(wanted)} input(s) ({names}), got {len(given)}")
        self._variant(given)

    def _variant(self, tensors: Sequence[Inferred]) -> int:
        """The first combination of types that starts like those of `tensors`."""
        spec, dtypes = self._spec, tuple(dtype for dtype, _ in tensors)
        described = (*spec.inputs, *spec.outputs)
        for tensor, (_, shape) in zip(described, tensors, strict=False):
            if tensor.ndim not in (None, len(shape)):
                raise ShapeError(f"{tensor.name!r} has {len(shape)} axes, expected {tensor.ndim}")
        supported = [variant[: len(dtypes)] for variant in spec.variants]
        if dtypes not in supported:
            found = (f"{x.name}: {dtype}" for x, dtype in zip(described, dtypes, strict=False))
            listed = " or ".join(f"({', '.join(one)})" for one in dict.fromkeys(supported))
            raise ArgumentTypeError(f"it does not support ({', '.join(found)}), only {listed}")
        return supported.index(dtypes)

    def _measured(self, sizing: Sizing, outputs: list[Inferred], arguments: list[Any]) -> list[Any]:
        """`outputs`, with symbols that get their values at run time for the unknown sizes."""
        if all(size is not None for _, shape in outputs for size in shape):
            return outputs
        length = sum(2 + len(shape) for _, shape in outputs)
        numbers = iter(sizing.scalars(sizing.graph.call(self._infer_output, arguments, length)))
        types = []
        for dtype, shape in outputs:
            _, _, *read = (next(numbers) for _ in range(2 + len(shape)))
            pairs = zip(shape, map(as_index, read), strict=True)
            types.append((dtype, tuple(sizing.size(x) if n is None else n for n, x in pairs)))
        return types
