"""The graph executor of the C runtime, for models exported as TVM's three files."""

from __future__ import annotations

import ctypes
import itertools
import json
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentTypeError, LibraryError, UnknownNameError
from tensorsmith.runtime import abi
from tensorsmith.runtime.arguments import Arguments
from tensorsmith.runtime.device import Device
from tensorsmith.runtime.gpu import Memory, drivers
from tensorsmith.runtime.loader import Instance
from tensorsmith.runtime.module import Module
from tensorsmith.runtime.params import Params, contents
from tensorsmith.runtime.registry import register_global_func
from tensorsmith.runtime.tensor import GpuTensor, tensor

_CreateOver = ctypes.CFUNCTYPE(
    *(ctypes.c_int32, ctypes.POINTER(abi.Library), ctypes.c_void_p, ctypes.c_char_p),
    *(ctypes.c_size_t, abi.Device, ctypes.POINTER(ctypes.c_void_p)),
)


class GraphExecutor:
    """Runs a graph of a library's kernels. A key is a name or a position.

    Each method is also a packed function, `executor["run"]`. Tensors are copied in and out.
    """

    def __init__(
        self, graph: str | bytes, module: Module, device_type: int, device_id: int = 0
    ) -> None:
        if not isinstance(graph, str | bytes) or not isinstance(module, Module):
            raise ArgumentTypeError("expected the text of a graph's JSON, and then a module")
        if not isinstance(device_type, int) or not isinstance(device_id, int):
            raise ArgumentTypeError("expected a device's type and index, such as 1 and 0")
        text = graph.encode(errors="replace") if isinstance(graph, str) else graph
        drivers.claim(module._image.device)
        self._kernels = kernels = instance = module._image.instance
        create = instance.library.create_executor
        if not instance.library.executor_method(0):
            instance = _lender(module._image.device)
            lent = _CreateOver.from_address(instance.library.extension(b"executor.1"))
            create = partial(lent, kernels.library)
        self._instance, self._handle = instance, ctypes.c_void_p()
        self._lock = threading.RLock()
        weakref.finalize(self, _destroy, instance, self._handle).atexit = False
        device = abi.Device(device_type, device_id)
        self._device = Device(device_type, device_id)
        if create(kernels.handle, text, len(text), device, self._handle):
            raise instance.error()
        names = map(instance.library.executor_method, itertools.count())
        self._methods = [name.decode() for name in itertools.takewhile(bool, names)]

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._methods:
            hint = f"the functions are {', '.join(self._methods)}"
            raise UnknownNameError(f"there is no function {name!r}", hint=hint)
        method: Callable[..., Any] = getattr(self, name)
        return method

    def load_params(self, params: Params) -> None:
        """Fill the weights from a `.params` file, given its contents or its path."""
        self._call("load_params", contents(params))

    def set_input(self, key: str | int, value: Any) -> None:
        self._call("set_input", key, value)

    def run(self) -> None:
        self._call("run")

    def get_input(self, key: str | int, out: Any = None) -> Any:
        """A copy of an input or a weight, in `out` or else in a new tensor."""
        return self._fetch("get_input", key, out)

    def get_output(self, key: str | int, out: Any = None) -> Any:
        """A copy of an output, in `out` or else in a new tensor."""
        return self._fetch("get_output", key, out)

    def get_num_inputs(self) -> int:
        """As in TVM, the count includes the weights."""
        return int(self._call("get_num_inputs"))

    def get_num_outputs(self) -> int:
        return int(self._call("get_num_outputs"))

    def get_input_info(self) -> dict[str, dict[str, Any]]:
        """`"shape"` and `"dtype"`, each by name, of the inputs that are not weights."""
        return self._info("get_input_info")

    def get_output_info(self) -> dict[str, dict[str, Any]]:
        """`"shape"` and `"dtype"`, each by name."""
        return self._info("get_output_info")

    def _info(self, method: str) -> dict[str, dict[str, Any]]:
        info: dict[str, dict[str, Any]] = json.loads(self._call(method))
        return info | {"shape": {name: tuple(shape) for name, shape in info["shape"].items()}}

    def _fetch(self, method: str, key: str | int, out: Any) -> Any:
        if out is None:
            return self._call(method, key)
        self._call(method, key, out, writes_last=True)
        return out

    def _call(self, method: str, *given: Any, writes_last: bool = False) -> Any:
        arguments, result = Arguments.packed(given, writes_last=writes_last), abi.Value()
        call = partial(self._instance.library.executor_call, self._handle, method.encode())
        with self._lock:
            if call(arguments.values, len(given), result):
                raise self._instance.error()
            if self._device.device_type != abi.CPU and arguments.gpu:
                self._device.sync()  # The tensor's framework may use another stream.
            if self._device.device_type != abi.CPU and result.tag == abi.TAG_TENSOR:
                own = Memory(abi.Tensor.from_address(result.payload.pointer))
                return tensor(GpuTensor(own), self._device)
            value = abi.read_value(result)
            return tensor(value) if isinstance(value, np.ndarray) else value


@cache
def _lender(kind: str) -> Instance:
    """Runs the graphs that users write over a library which holds no executor."""
    if instance := drivers.bare_library(kind):
        return instance
    raise LibraryError(
        "this library holds no graph executor, and without the compiler there is none to lend it",
        hint="export the library with `executor=True`",
    )


def _destroy(instance: Instance, executor: ctypes.c_void_p) -> None:
    instance.library.destroy_executor(executor)


register_global_func("tvm.graph_runtime.create", GraphExecutor)
