"""`cuda_compute`. The CUDA runtime cannot work on the emulated driver, so only a GPU launches."""

import ctypes
import re
import subprocess

import numpy as np
import pytest
from emulation.backends import on
from plugin_cases import EXTERNS, cxx_spec, extern
from support import normal, tool

import tensorsmith as ts
from tensorsmith.plugins import build_plugins
from tensorsmith.runtime import arguments

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def manager():
    tool("nvcc")
    spec = cxx_spec()
    spec["Saturate"]["support_dtypes"] = {"T": ["float"]}
    spec["Saturate"]["externs"] = {
        "infer_output": extern("acme::like_first"),
        "cuda_compute": extern("acme::saturate_on_cuda", source="ops.cu"),
    }
    return build_plugins(spec, externs_dir=EXTERNS)["tensorsmith"]


def model(manager, top):
    """Peaks has only `cpu_compute`, so the library holds the code of both compilers."""
    graph = ts.Graph()
    x = graph.input("x", (2, 300))
    graph.output("y", manager.Saturate(x, top=top))
    graph.output("peaks", manager.Peaks(x)[0])
    return graph


@on("cuda-forward")
def test_it_gets_the_devices_memory_and_the_calls_stream(
    manager, gpu_backend, monkeypatch, tmp_path
):
    module, device = ts.compile(model(manager, -1), "cuda"), gpu_backend.device
    x = ts.tensor(normal(2, 300), device)
    y, peaks = ts.empty((2, 300), "float32", device), ts.empty((2, 150), "float32", device)

    driver, context, stream = ctypes.CDLL(gpu_backend.driver), ctypes.c_void_p(), ctypes.c_void_p()
    assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not driver.cuCtxPushCurrent_v2(context)
    assert not driver.cuStreamCreate(ctypes.byref(stream), 0)
    assert not driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    monkeypatch.setattr(arguments, "current_stream", lambda *_: stream.value)

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    given = f"given {x._memory.tensor.data} {y._memory.tensor.data} {stream.value}$"
    with pytest.raises(ValueError, match=f"plugin Saturate: {given}"):
        module(Foreign(), y, peaks)

    module.export_library(path := tmp_path / "model.so")
    needed = subprocess.check_output([tool("readelf"), "-d", path], text=True)
    assert not re.search("cudart|stdc|gcc", needed)


def test_a_cpu_needs_cpu_compute(manager):
    with pytest.raises(NotImplementedError, match=r"Saturate has no cpu_compute.*--target cuda"):
        ts.compile(model(manager, 1))


@on("cuda-gpu")
def test_it_runs(gpu_backend, manager):
    y, _ = ts.compile(model(manager, 0.5), "cuda")(x := normal(2, 300))
    np.testing.assert_array_equal(y, np.clip(x, -0.5, 0.5))
