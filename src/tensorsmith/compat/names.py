"""All that `import tvm` offers: for each module, its names and where each is defined."""

from __future__ import annotations

from tensorsmith import te


def _from(source: str, names: str) -> dict[str, str]:
    """`names` are separated by spaces, and `theirs=ours` is one that is spelled differently."""
    pairs = (name.partition("=") for name in names.split())
    return {theirs: f"tensorsmith{source}:{ours or theirs}" for theirs, _, ours in pairs}


_TE = _from(".te", " ".join([*te.__all__, "size_var=var"]))
_DEVICES = _from("", "cpu cuda gpu=cuda opencl cl=opencl metal")
_DEVICES |= _from(".compat.runtime", "device context=device")
_ARRAYS = _from(".compat.runtime", "NDArray array empty from_dlpack")
_REGISTRY = _from(
    ".compat.runtime", "get_global_func register_global_func register_func=register_global_func"
)
_PARAMS = _from(".compat.runtime", "load_param_dict save_param_dict")
_SCHEDULES = _from(".compat.kernels", "PrimFunc Schedule")
_GPU_PASSES = _from(".compat.passes", "DefaultGPUSchedule=done_when_building")
_EXECUTOR = _from(".compat.executors", "GraphModule create")
_FOLDERS = _from(".compat.folders", "tempdir")
_CC = _from(".compat.linking", "create_shared")
_XCODE = _from(".compat.xcode", "compile_metal create_dylib")

MODULES: dict[str, dict[str, str]] = {
    # Until 0.7, `te` was the top level.
    "tvm": {name: place for name, place in _TE.items() if name.islower()}
    | _DEVICES
    | _REGISTRY
    | _from("", "TVMError=Error lower")
    | _from(".compat.building", "build compile=build")
    | _from(".compat.ir", "IRModule")
    | _from(".compat.runtime", "convert"),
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
    "tvm.ir": _from(".compat.ir", "IRModule"),
    "tvm.module": _from(".compat.modules", "load=load_module")
    | _from(".compat.targets", "enabled"),
    "tvm.nd": _ARRAYS | _DEVICES,
    "tvm.relax": _from(".compat.relax", "BlockBuilder Var const TensorStructInfo=TensorType")
    | _from(".compat.building", "build=build_relax")
    | _from(".compat.executors", "VirtualMachine"),
    "tvm.relax.op": _from(".compat.relax_ops", "add divide matmul multiply reshape subtract"),
    "tvm.relax.op.nn": _from(".compat.relax_ops", "conv2d max_pool2d relu softmax"),
    "tvm.relax.transform": _from(
        ".compat.passes", "BindParams=bind_params LegalizeOps=done_when_building"
    ),
    "tvm.relay": _PARAMS
    | _from(".compat.relay", "build")
    | _from(".compat.passes", "build_config=pass_context"),
    "tvm.relay.frontend": _from(".compat.relay", "from_mxnet from_onnx"),
    "tvm.rpc": _from(".compat.rpc", "connect connect_tracker"),
    "tvm.runtime": _ARRAYS
    | _DEVICES
    | _PARAMS
    | _from("", "Device")
    | _from(".compat.runtime", "Tensor=NDArray convert tensor=array")
    | _from(".compat.modules", "Module load_module")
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
    "tvm.te": _TE | _from(".compat.kernels", "create_prim_func"),
    "tvm.testing": _from(".compat.testing", "assert_allclose main"),
    "tvm.tir": _SCHEDULES | _from(".te", "all any const if_then_else"),
    "tvm.tir.transform": _GPU_PASSES,
    "tvm.transform": _from(".compat.passes", "PassContext=pass_context Sequential=sequential"),
}
