"""All that `import tvm` offers: for each module, its names and where each is defined."""

from __future__ import annotations

import importlib
import pkgutil
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensorsmith import te
from tensorsmith.compat.missing import MissingModuleError, MissingNameError


def _from(source: str, names: str) -> dict[str, str]:
    """`names` are separated by spaces, and `theirs=ours` is one that is spelled differently."""
    pairs = (name.partition("=") for name in names.split())
    return {theirs: f"tensorsmith{source}:{ours or theirs}" for theirs, _, ours in pairs}


_TE = _from(".te", " ".join([*te.__all__, "size_var=var"]))
_DEVICES = _from("", "cpu cuda gpu=cuda opencl cl=opencl metal")
_DEVICES |= _from(".compat.arrays", "device context=device")
_ARRAYS = _from(".compat.arrays", "NDArray array empty from_dlpack")
_REGISTRY = _from(
    ".compat.arrays", "get_global_func register_global_func register_func=register_global_func"
)
_PARAMS = _from(".compat.arrays", "load_param_dict save_param_dict")
_SCHEDULES = _from(".compat.tensor_ir", "PrimFunc Schedule")
_GPU_PASSES = _from(".compat.build_calls", "DefaultGPUSchedule=done_when_building")
_EXECUTOR = _from(".compat.model_runners", "GraphModule create")
_FOLDERS = _from(".compat.folders", "tempdir")
_CC = _from(".compat.linking", "create_shared")
_XCODE = _from(".compat.linking", "compile_metal create_dylib")

MODULES: dict[str, dict[str, str]] = {
    # Until 0.7, `te` was the top level.
    "tvm": {name: place for name, place in _TE.items() if name.islower()}
    | _DEVICES
    | _REGISTRY
    | _from("", "TVMError=Error lower")
    | _from(".compat.build_calls", "build compile=build")
    | _from(".compat.ir_module", "IRModule")
    | _from(".compat.arrays", "convert"),
    "tvm.contrib": {},
    "tvm.contrib.cc": _CC,
    "tvm.contrib.graph_executor": _EXECUTOR,
    "tvm.contrib.graph_runtime": _EXECUTOR,
    "tvm.contrib.msc": {},
    "tvm.contrib.msc.core": {},
    "tvm.contrib.msc.core.utils": _from(".compat.folders", "msc_dir")
    | _from(".compat.msc", "MSCFramework dict_equal"),
    "tvm.contrib.msc.core.utils.namespace": _from(".compat.msc", "MSCFramework"),
    "tvm.contrib.msc.pipeline": _from(".compat.msc", "MSCManager"),
    "tvm.contrib.msc.plugin": _from(".compat.msc", "build_plugins"),
    "tvm.contrib.tf_op": _from(".integrations.tensorflow", "Module OpModule=Module"),
    "tvm.contrib.util": _FOLDERS,
    "tvm.contrib.utils": _FOLDERS,
    "tvm.contrib.xcode": _XCODE,
    "tvm.ir": _from(".compat.ir_module", "IRModule"),
    "tvm.module": _from(".compat.runtime_modules", "load=load_module")
    | _from(".compat.targets", "enabled"),
    "tvm.nd": _ARRAYS | _DEVICES,
    "tvm.relax": _from(".compat.relax", "BlockBuilder Var const TensorStructInfo=TensorType")
    | _from(".compat.build_calls", "build=build_relax")
    | _from(".compat.model_runners", "VirtualMachine"),
    "tvm.relax.op": _from(".compat.relax", "add divide matmul multiply reshape subtract"),
    "tvm.relax.op.nn": _from(".compat.relax", "conv2d max_pool2d relu softmax"),
    "tvm.relax.transform": _from(
        ".compat.build_calls", "BindParams=bind_params LegalizeOps=done_when_building"
    ),
    "tvm.relay": _PARAMS
    | _from(".compat.relay", "build")
    | _from(".compat.build_calls", "build_config=pass_context"),
    "tvm.relay.frontend": _from(".compat.relay", "from_mxnet from_onnx"),
    "tvm.rpc": _from(".compat.rpc_client", "connect connect_tracker"),
    "tvm.runtime": _ARRAYS
    | _DEVICES
    | _PARAMS
    | _from("", "Device")
    | _from(".compat.arrays", "Tensor=NDArray convert tensor=array")
    | _from(".compat.runtime_modules", "Module load_module")
    | _from(".compat.targets", "enabled"),
    "tvm.s_tir": _SCHEDULES,
    "tvm.s_tir.transform": _GPU_PASSES,
    "tvm.script": {},
    "tvm.script.relax": _from(".compat.relax", "Tensor=TensorType"),
    "tvm.support": {},
    "tvm.support.cc": _CC,
    "tvm.support.utils": _FOLDERS,
    "tvm.support.xcode": _XCODE,
    "tvm.target": _from(".compat.targets", "Target create=Target"),
    "tvm.te": _TE | _from(".compat.tensor_ir", "create_prim_func"),
    "tvm.testing": _from(".compat.testing", "assert_allclose main"),
    "tvm.tir": _SCHEDULES | _from(".te", "all any const if_then_else"),
    "tvm.tir.transform": _GPU_PASSES,
    "tvm.transform": _from(".compat.build_calls", "PassContext=pass_context Sequential=sequential"),
}


class _Module(ModuleType):
    """A name is resolved at its first use, so a script needs only the packages that it uses."""

    def __getattr__(self, name: str) -> Any:
        full, names = f"{self.__name__}.{name}", MODULES[self.__name__]
        if full in MODULES:
            return importlib.import_module(full)
        if name not in names:
            raise MissingNameError(full)
        return pkgutil.resolve_name(names[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *MODULES[self.__name__]]


class Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "tvm":
            return None
        # Giving up would let Python find a part of the real TVM, or word the error itself.
        if name not in MODULES:
            raise MissingModuleError(name)
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name, "TVM's spellings of tensorsmith.")

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__all__"] = [name for name in MODULES[module.__name__] if name[0] != "_"]
