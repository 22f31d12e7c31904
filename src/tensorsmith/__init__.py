"""tensorsmith compiles models and kernels into native libraries that need only libc."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tensorsmith._version import __version__
from tensorsmith.common.errors import Error
from tensorsmith.common.target import Target
from tensorsmith.runtime.device import Device, cpu, cuda, metal, opencl
from tensorsmith.runtime.executor import GraphExecutor
from tensorsmith.runtime.function import Function
from tensorsmith.runtime.gpu import Loadable, drivers
from tensorsmith.runtime.module import Module, load_module
from tensorsmith.runtime.params import load_param_dict, save_param_dict
from tensorsmith.runtime.registry import get_global_func, register_global_func
from tensorsmith.runtime.tensor import Tensor, empty, from_dlpack, tensor

if TYPE_CHECKING:
    from tensorsmith import ops, te
    from tensorsmith.compiler.driver.build_kernels import build, lower
    from tensorsmith.compiler.driver.compile_model import compile  # noqa: A004
    from tensorsmith.compiler.graph.graph import Graph

__all__ = [
    "Device",
    "Error",
    "Function",
    "Graph",
    "GraphExecutor",
    "Module",
    "Target",
    "Tensor",
    "__version__",
    "build",
    "compile",
    "cpu",
    "cuda",
    "empty",
    "from_dlpack",
    "get_global_func",
    "load_module",
    "load_param_dict",
    "lower",
    "metal",
    "opencl",
    "ops",
    "register_global_func",
    "save_param_dict",
    "te",
    "tensor",
]

# The compiler is imported on first use, so that a program that only runs libraries starts quickly.
_LAZY_MODULES = ("ops", "te")
_LAZY_NAMES = {
    "Graph": "compiler.graph.graph",
    "build": "compiler.driver.build_kernels",
    "compile": "compiler.driver.compile_model",
    "lower": "compiler.driver.build_kernels",
}


def _bare_library(kind: str) -> Loadable:
    from tensorsmith.compiler.driver.device_access import bare_library

    return bare_library(kind)


drivers.build = _bare_library


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
