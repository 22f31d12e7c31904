"""What only CUDA has: streams, contexts, architectures and other frameworks' tensors.

All but the last test run on the emulated driver, whose work waits until something needs it.
"""

import ctypes
import gc
import weakref
from contextlib import contextmanager

import pytest
from emulation.backends import on
from numpy.testing import assert_array_equal
from support import normal

import tensorsmith as ts
from tensorsmith.runtime import abi, gpu
from tensorsmith.runtime.tensor import GpuTensor

emulated = on("cuda-forward")
X = normal(37)


class Cuda:
    """The driver, as a framework would use it."""

    def __init__(self, backend):
        self.library = ctypes.CDLL(backend.driver)
        self.primary = self.new("cuDevicePrimaryCtxRetain", 0)

    def new(self, function, *arguments):
        handle = ctypes.c_void_p()
        assert not self.library[function](ctypes.byref(handle), *arguments)
        return handle

    @contextmanager
    def current(self, context):
        assert not self.library.cuCtxPushCurrent_v2(context)
        yield
        self.new("cuCtxPopCurrent_v2")

    def stream(self):
        with self.current(self.primary):
            return self.new("cuStreamCreate", 1).value

    def finish(self, stream):
        with self.current(self.primary):
            assert not self.library.cuStreamSynchronize(ctypes.c_void_p(stream))


@pytest.fixture
def cuda(gpu_backend, device):
    assert device.exist
    return Cuda(gpu_backend)


class Foreign:
    """Another framework's tensor. Like CuPy's, it may tell its stream."""

    def __init__(self, array, stream=None):
        self.own, self.asked = ts.tensor(array, ts.cuda()), []
        if stream:
            self.__cuda_array_interface__ = {"stream": stream}

    def __dlpack_device__(self):
        return abi.CUDA, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        self.asked.append(stream)
        return self.own.__dlpack__(stream=-1, max_version=max_version)

    def peek(self):
        """Its memory now, whatever is pending on other streams."""
        return self.own.numpy()


@emulated
def test_a_call_joins_its_tensors_stream(cuda, kernels):
    stream = cuda.stream()
    x, y = Foreign(X, stream), Foreign(0 * X, stream)
    kernels["mirror"](x, y)
    assert {*x.asked} == {*y.asked} == {stream} and not y.peek().any()
    assert not cuda.new("cuCtxGetCurrent")
    cuda.finish(stream)
    assert_array_equal(y.peek(), 2 * X[::-1])
    assert_array_equal(kernels["mirror"](x).numpy(), 2 * X[::-1])


@emulated
def test_a_call_waits_if_it_cannot_know_the_stream(gpu_backend, kernels):
    x, y = Foreign(X), Foreign(0 * X)
    kernels["mirror"](x, y)
    assert x.asked == [1] and gpu_backend.counters.pending == 0
    assert_array_equal(y.peek(), 2 * X[::-1])


@emulated
def test_working_memory_is_not_shared_between_streams(gpu_backend, cuda, kernels):
    first, second = cuda.stream(), cuda.stream()
    x, y, other = Foreign(X, first), Foreign(0 * X, first), Foreign(X, second)
    kernels["mirror"](x, y)
    kernels["mirror"](other, other)
    assert_array_equal(y.peek(), 2 * X[::-1])
    assert gpu_backend.counters.pending
    cuda.finish(second)


@emulated
def test_dlpack_shares_memory_both_ways(gpu_backend, cuda, kernels):
    x = Foreign(X)
    shared = ts.from_dlpack(x)
    kernels["reverse"](shared, shared)
    assert gpu_backend.counters.pending
    capsule = shared.__dlpack__(stream=cuda.stream(), max_version=(1, 0))
    assert gpu_backend.counters.pending == 0
    assert_array_equal(x.peek(), X[::-1])
    assert_array_equal(ts.tensor(x).numpy(), X[::-1])
    memory = weakref.ref(x.own._memory)
    del x, shared
    assert memory()
    del capsule
    gc.collect()
    assert not memory()


@emulated
def test_tensors_bring_their_context(gpu_backend, cuda, kernels):
    context = cuda.new("cuCtxCreate_v2", 0, 0)
    data = cuda.new("cuMemAlloc_v2", ctypes.c_size_t(X.nbytes))
    layout = abi.data_type(X.dtype), (ctypes.c_int64 * 1)(37)
    x = GpuTensor(gpu.Memory(abi.Tensor(data, abi.Device(abi.CUDA, 0), 1, *layout))).copyfrom(X)
    uploaded = gpu_backend.counters.uploaded_bytes
    kernels["mirror"](x, x)
    assert gpu_backend.counters.uploaded_bytes == uploaded
    assert_array_equal(kernels["add"](ts.tensor(X, ts.cuda()), x).numpy(), X + 2 * X[::-1])
    assert cuda.new("cuCtxPopCurrent_v2").value == context.value


@emulated
def test_each_device_gets_the_code_that_suits_it(cuda, folder):
    module, image = ts.load_module(folder / "kernels.so"), cuda.library.emulation_last_image
    image.restype = ctypes.c_char_p
    assert [ts.cuda(at).compute_version for at in range(3)] == ["8.6", "10.0", "7.0"]
    for index, start in enumerate([b"\x7fELF", b"//"]):
        result = module["mirror"](ts.tensor(X, ts.cuda(index)))
        assert image().startswith(start) and result.device == ts.cuda(index)
        assert_array_equal(ts.tensor(result, ts.cuda(2)).numpy(), 2 * X[::-1])
    with pytest.raises(RuntimeError, match="is sm_70; it holds cubin for sm_90, cubin for sm_80"):
        module.time_evaluator("mirror", ts.cuda(2))(X)
    module.import_module(ts.load_module(folder / "kernels.ptx"))
    module(X, X)
    assert image() == (folder / "kernels.ptx").read_bytes()


@emulated
def test_bad_tensors(kernels):
    x, elsewhere = (ts.tensor(X, ts.cuda(at)) for at in (0, 1))
    with pytest.raises(ValueError, match=r"'A' is on cuda\(0\) and 'B' is on cuda\(1\)"):
        kernels["add"](x, elsewhere)
    liar = abi.describe_array(X)
    liar.device.type = abi.CUDA
    with pytest.raises(ValueError, match="tensor 'a': its data is not memory of CUDA's"):
        kernels["mirror"](GpuTensor(gpu.Memory(liar)))
    liar.data = elsewhere._memory.tensor.data
    with pytest.raises(ValueError, match=r"its data is on cuda\(1\), not cuda\(0\)"):
        kernels["mirror"](GpuTensor(gpu.Memory(liar)))
    with pytest.raises(MemoryError, match="out of device memory: cannot allocate 1073741824 bytes"):
        ts.empty(ts.cuda().total_global_memory, "uint8", ts.cuda())


@emulated
def test_tvm_calls_on_its_stream(cuda, folder):
    tvm_ffi = pytest.importorskip("tvm_ffi")
    stream, (x, y) = cuda.stream(), (Foreign(array) for array in (X, 0 * X))
    arguments = [tvm_ffi.from_dlpack(one) for one in (x, y)]
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), stream):
        tvm_ffi.load_module(str(folder / "kernels.so"))["mirror"](*arguments)
    assert not y.peek().any()
    cuda.finish(stream)
    assert_array_equal(y.peek(), 2 * X[::-1])


@on("cuda-gpu")
def test_pytorchs_tensors_on_its_current_stream(kernels):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.arange(1 << 22, device="cuda", dtype=torch.float32) + 1
        y = torch.empty_like(x)
        kernels["mirror"](x, y)
        assert torch.equal(y, 2 * x.flip(0))
        assert torch.equal(torch.from_dlpack(kernels["mirror"](x[1::2])), 2 * x[1::2].flip(0))
