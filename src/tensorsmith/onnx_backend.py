"""ONNX's standard backend interface: `onnx.backend.test.BackendTest(tensorsmith.onnx_backend)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from tensorsmith.common.errors import ArgumentTypeError, UnknownNameError, UnsupportedError
from tensorsmith.common.target import Target
from tensorsmith.compiler.driver.compile_model import compile  # noqa: A004
from tensorsmith.frontends.onnx.node import ConstantNeededError
from tensorsmith.runtime.module import Module

__all__ = ["prepare", "run_model", "run_node", "supports_device"]

# How many libraries to keep for a model that is compiled anew for each value of some input.
_VARIANTS = 16


class PreparedModel(BackendRep):
    """A compiled model. If inputs decide a rank or an axis, it is compiled once their values are
    given, and again for other values. `fixed` names those that have been found so far."""

    def __init__(self, model: onnx.ModelProto, target: str | Target = "cpu") -> None:
        self._model, self._target = model, target
        weights = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [info.name for info in model.graph.input if info.name not in weights]
        self._outputs = namedtupledict("Outputs", [info.name for info in model.graph.output])
        self._variant = lru_cache(_VARIANTS)(self._compile)
        self.fixed: list[str] = []
        with suppress(ConstantNeededError):
            self._variant(())

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for a list of inputs, a dict of them, or just one."""
        arrays = self._by_name(inputs)
        module = self._module_for(arrays)
        results = module.run({k: array for k, array in arrays.items() if k not in self.fixed})
        return self._outputs(*(results[info.name] for info in self._model.graph.output))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(given) != len(self._inputs):
                raise ArgumentTypeError(f"expected {len(self._inputs)} inputs, got {len(given)}")
            inputs = dict(zip(self._inputs, given, strict=True))
        if missing := [name for name in self._inputs if name not in inputs]:
            raise UnknownNameError(f"the input {missing[0]!r} is missing")
        return {name: np.asarray(value) for name, value in inputs.items()}

    def _module_for(self, arrays: Mapping[str, Any]) -> Module:
        while True:
            tensors = (onnx.numpy_helper.from_array(arrays[name], name) for name in self.fixed)
            try:
                return self._variant(tuple(tensor.SerializeToString() for tensor in tensors))
            except ConstantNeededError as error:
                needed = [n for n in error.inputs if n in arrays and n not in self.fixed]
                if not needed:
                    raise
                self.fixed += needed

    def _compile(self, serialized: tuple[bytes, ...]) -> Module:
        tensors = map(onnx.TensorProto.FromString, serialized)
        constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
        return compile(self._model, self._target, constants=constants)


def supports_device(device: str) -> bool:
    """Whether models can run on `device`. Only "CPU" can."""
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Compile `model`. Other options, such as the tolerances of ONNX's tests, are ignored."""
    if not supports_device(device):
        raise UnsupportedError(f"the backend cannot run on {device!r}", hint="use 'CPU'")
    if not isinstance(model, onnx.ModelProto):
        raise ArgumentTypeError(f"expected an onnx.ModelProto, got {type(model).__name__}")
    return PreparedModel(model)


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    """Compile `model` and run it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node, given an array for each input that it names. It has the meaning of
    `opset_version`, by default the newest."""
    names = list(filter(None, node.input))
    if len(inputs) != len(names):
        raise ArgumentTypeError(f"expected {len(names)} inputs, got {len(inputs)}")
    arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
    helper = onnx.helper
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
    graph = helper.make_graph([node], node.op_type, declared, outputs)
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device)
