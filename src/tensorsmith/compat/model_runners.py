"""TVM's ways to run a model: the graph executor and Relax's virtual machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tensorsmith as ts
from tensorsmith.common.errors import ArgumentError, BoundsError, UnknownNameError
from tensorsmith.compat.arrays import NDArray, array, as_arrays
from tensorsmith.compat.missing import Partial
from tensorsmith.compat.wrappers import Wrapper, for_scripts, unwrap, wrap
from tensorsmith.runtime.params import LAYOUT_RECORD


class WholeModel:
    """The methods of a graph executor, over a library that runs its model in one call."""

    def __init__(self, module: ts.Module, device: ts.Device) -> None:
        self._module, self._device = module, device
        self._main = module[module.entry_name]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] | None = None

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return for_scripts(getattr(self, name))

    def set_input(self, key: str | int, value: Any) -> None:
        copy = np.array(value.numpy() if isinstance(value, ts.Tensor) else value)
        self._inputs[_name(key, self._main.inputs, "input")] = copy

    def run(self) -> None:
        self._outputs = self._module.run(self._inputs)

    def get_output(self, key: str | int, out: Any = None) -> Any:
        if self._outputs is None:
            raise ArgumentError("there are no outputs yet", hint="call run() first")
        result = self._outputs[_name(key, self._main.outputs, "output")]
        return ts.tensor(result, self._device) if out is None else out.copyfrom(result)

    def get_num_inputs(self) -> int:
        return len(self._main.inputs)

    def get_num_outputs(self) -> int:
        return len(self._main.outputs)

    def get_input_info(self) -> dict[str, dict[str, Any]]:
        inputs = self._main.inputs
        return {field: {p.name: getattr(p, field) for p in inputs} for field in ("shape", "dtype")}


def _name(key: str | int, parameters: Sequence[Any], role: str) -> str:
    names: list[str] = [parameter.name for parameter in parameters]
    if key not in (*names, *range(len(names))):
        kind = UnknownNameError if isinstance(key, str) else BoundsError
        raise kind(f"there is no {role} {key!r}", hint=f"the {role}s are {', '.join(names)}")
    return key if isinstance(key, str) else names[key]


class GraphModule(Wrapper):
    """Wraps a `ts.GraphExecutor` or a `WholeModel`."""

    spelling = "tvm.contrib.graph_executor.GraphModule"

    def __init__(self, module: Any) -> None:
        super().__init__(unwrap(module))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return for_scripts(self.native[name])

    def set_input(self, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        if LAYOUT_RECORD in params:  # what `relay.build` gave, which is checked as a whole
            self.load_params(ts.save_param_dict(as_arrays(params)))
            params = {}
        if key is not None:
            self.native.set_input(key, unwrap(value))
        for name, item in params.items():
            self.native.set_input(name, unwrap(item))

    def run(self, **inputs: Any) -> None:
        self.set_input(**inputs)
        self.native.run()

    def get_input_info(self) -> tuple[dict[str, Any], dict[str, Any]]:
        info = self.native.get_input_info()
        return info["shape"], info["dtype"]


wrap.register(ts.GraphExecutor, GraphModule)


def create(graph_json_str: str, libmod: Any, device: Any = None, *, ctx: Any = None) -> GraphModule:
    place = device or ctx or ts.cpu()
    executor = ts.GraphExecutor(graph_json_str, unwrap(libmod), place.device_type, place.device_id)
    return GraphModule(executor)


class VirtualMachine(Partial):
    """`machine[name](*inputs)` gives new arrays on the machine's device."""

    spelling = "tvm.relax.VirtualMachine"

    def __init__(self, rt_mod: Any, device: ts.Device) -> None:
        self._module, self._device = unwrap(rt_mod), device

    def __getitem__(self, name: str) -> Callable[..., Any]:
        function = self._module[name]

        def call(*inputs: Any) -> Any:
            results = function(*map(unwrap, inputs))
            if isinstance(results, tuple):
                return tuple(map(self._on_device, results))
            return self._on_device(results)

        return call

    def _on_device(self, result: Any) -> NDArray:
        return NDArray(result) if isinstance(result, ts.Tensor) else array(result, self._device)
