import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsmith as ts
from tensorsmith.runtime.timing import Plan


def test_tensor_copies_and_asarray_shares():
    source = np.arange(6, dtype="int16").reshape(2, 3)
    tensor = ts.tensor(source.T, ts.cpu())
    assert (tensor.shape, tensor.dtype, tensor.device) == ((3, 2), "int16", ts.cpu(0))
    source[...] = 0
    tensor.numpy()[...] = 0
    np.asarray(tensor)[0, 0] = 9
    assert_array_equal(tensor.numpy(), [[9, 3], [1, 4], [2, 5]])
    assert np.asarray(tensor).ctypes.data % 64 == 0
    assert ts.tensor(np.float32(2)).numpy() == 2
    assert ts.empty((0, 3), "bfloat16").shape == (0, 3)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ts.empty((2, -1)), "negative size"),
        (lambda: ts.empty((2.5,)), "tuple of integers"),
        (lambda: ts.empty((2,), "float7"), "cannot have dtype float7"),
        (lambda: ts.empty((2**40, 2**40)), "cannot allocate"),
        (lambda: ts.empty(2, device=ts.Device(7)), "not a device that is available"),
        (lambda: ts.tensor(["a"]), "cannot have dtype"),
        (lambda: ts.tensor([[1], [1, 2]]), "cannot make an array"),
        (lambda: ts.empty(2).copyfrom([1, 2, 3]), r"shape \(3,\) into shape \(2,\)"),
        (lambda: ts.empty(1, "int32").copyfrom([0.5]), "without loss"),
        (lambda: ts.from_dlpack([1]), "does not support DLPack"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ts.Error, match=message):
        attempt()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_dlpack_shares_memory_with_torch(dtype):
    torch = pytest.importorskip("torch")
    theirs = torch.zeros(2, 3, dtype=getattr(torch, dtype))
    ours = ts.from_dlpack(theirs.T)
    assert (ours.shape, ours.dtype) == ((3, 2), dtype)
    ours.copyfrom([[1, 0], [0, 0], [1, 1]])
    assert theirs.tolist() == [[1, 0, 1], [0, 0, 1]]
    again = torch.from_dlpack(ours)
    assert (again.data_ptr(), again.dtype) == (theirs.data_ptr(), theirs.dtype)


def test_torch_arguments(arithmetic):
    torch = pytest.importorskip("torch")
    a = torch.arange(6.0, requires_grad=True).reshape(2, 3)
    total, difference = torch.empty(3, 2).T, torch.empty(2, 3)
    arithmetic(a, torch.ones(3).expand(2, 3), total, difference)
    assert torch.equal(total, a + 1)
    arithmetic(torch.nn.Parameter(torch.ones(3, 3))[1:], a, total, difference)
    assert torch.equal(difference, 1 - a)
    with pytest.raises(TypeError, match="cannot be shared"):
        arithmetic(torch.ones(2, 3).to_sparse(), a)
    with pytest.raises(ts.Error, match="negated view"):
        arithmetic(torch.ones(2, 3, dtype=torch.complex64).conj().imag, a)


def test_short_runs_are_made_again_with_more_calls():
    numbers = []
    timings = Plan(1, 2, min_repeat_ms=10).measure(lambda n: numbers.append(n) or n * 1e-3)
    assert numbers == [1, 12, 12]
    assert timings.results == pytest.approx([1e-3, 1e-3])
