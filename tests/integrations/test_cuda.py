"""CUDA libraries in the frameworks. Without a GPU the driver is emulated, and so is its stream."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from emulation.backends import on
from support import assert_close, tool

import tensorsmith as ts
from tensorsmith import te

pytestmark = pytest.mark.slow

A = np.float32([1, 2, 3])


def addone_for_cuda():
    a = te.placeholder((te.var("n"),), name="a")
    b = te.compute(a.shape, lambda i: a[i] + 1, name="b")
    return ts.build(te.auto_schedule(b, "cuda"), [a, b], "cuda", name="addone")


@on("cuda-forward", "cuda-gpu")
def test_tensorflow_on_its_default_device(gpu_backend):
    tf = pytest.importorskip("tensorflow")
    from tensorsmith.integrations.tensorflow import Module

    addone = Module(addone_for_cuda())["addone"]
    assert_close(addone(A), A + 1)
    assert_close(tf.function(lambda x: addone(x * 2) * 3)(A), (A * 2 + 1) * 3)


@on("cuda-forward", "cuda-gpu")
def test_torch_on_a_stream_of_its_own(gpu_backend):
    torch = pytest.importorskip("torch")
    from tensorsmith.integrations.torch import operator

    addone = operator(addone_for_cuda())
    assert_close(addone(torch.tensor(A)), A + 1)
    if gpu_backend.name == "cuda-gpu" and torch.cuda.is_available():
        with torch.cuda.stream(torch.cuda.Stream()):
            result = addone(torch.ones(1 << 24, device="cuda").cumsum(0).clamp(max=3)) * 3
            assert_close(result[:3].cpu(), (A + 1) * 3)


# The mock has the real TensorFlow's name, so it needs a process without that.
ON_A_STREAM = """
import ctypes, numpy as np, sys, tensorsmith as ts
from ctypes import byref, c_int64, c_void_p
from tensorsmith.runtime.dlpack import Capsule

driver, mock, _ = map(ctypes.CDLL, sys.argv[1:4])
tensors = [ts.tensor(np.float32(values), ts.cuda()) for values in ([1, 2, 3], [0, 0, 0])]
a, b = (c_void_p(Capsule.of(x, "it").tensor.data) for x in tensors)
context, stream = c_void_p(), c_void_p()
assert not driver.cuDevicePrimaryCtxRetain(byref(context), 0)
assert not driver.cuCtxPushCurrent_v2(context) and not driver.cuStreamCreate(byref(stream), 1)

@ctypes.CFUNCTYPE(None)
def meanwhile():
    for waited_for in (None, stream):
        driver.cuStreamSynchronize(waited_for)
        seen = (ctypes.c_float * 3)()
        driver.cuMemcpyDtoHAsync_v2(seen, b, c_int64(12), None)
        driver.cuStreamSynchronize(None)
        print(*seen)

library = open(sys.argv[4], "rb").read()
mock.run_on_gpu.restype = ctypes.c_char_p
print(mock.run_on_gpu(library, c_int64(len(library)), a, b, c_int64(3), stream, meanwhile))
"""


@on("cuda-forward")
def test_the_gpu_kernel_works_on_tensorflows_stream(gpu_backend, tmp_path):
    tf = pytest.importorskip("tensorflow")
    from tensorsmith.integrations import tensorflow as integration

    folder, name = Path(integration.__file__).parent, "libtensorflow_framework.so.2"
    symbol = (folder / "stream.h").read_text().split('"')[1]
    assert hasattr(ctypes.CDLL(name), symbol)
    flags = f"-shared -std=c++17 -w -cudart none -Xcompiler -fPIC -Xlinker -soname={name}".split()
    includes = [f"-I{folder}", f"-I{tf.sysconfig.get_include()}"]
    source = Path(__file__).with_name("mock_tensorflow.cpp")
    subprocess.run([tool("nvcc"), *flags, *includes, source, "-o", tmp_path / name], check=True)
    integration.export_operator(tmp_path / "operator.so")
    addone_for_cuda().export_library(tmp_path / "addone.so")
    files = [tmp_path / file for file in (name, "operator.so", "addone.so")]
    command = [sys.executable, "-c", ON_A_STREAM, gpu_backend.driver, *files]
    # The result appears once that stream has been waited for, and not before.
    assert subprocess.check_output(command, text=True) == "0.0 0.0 0.0\n2.0 3.0 4.0\nb''\n"
