import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsmith as ts
from tensorsmith.runtime import abi
from tensorsmith.runtime.arguments import Arguments
from tensorsmith.runtime.dlpack import Capsule, _pointer, _Versioned

ONES = np.ones((2, 3), "float32")
HOST_MEMORY = {"CUDA's pinned": 3, "ROCm's pinned": 11, "managed": 13}


class Producer:
    def __init__(self, device=abi.CPU, major=1):
        self.array, self.device, self.major = ONES.copy(), device, major

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        managed.version[0], managed.tensor.device.type = self.major, self.device
        return capsule


class FlaggedCopy:
    def __dlpack__(self, **options):
        return ONES.__dlpack__(**options, copy=True)


class SilentCopy:
    def __dlpack__(self, **options):
        return ONES.copy().__dlpack__(**options)


class UnversionedCopy:
    def __dlpack__(self, stream=None):
        return ONES.copy().__dlpack__()


@pytest.mark.parametrize("copying", [FlaggedCopy, SilentCopy, UnversionedCopy])
def test_a_copy_is_read_and_never_written(arithmetic, copying):
    assert_array_equal(arithmetic(copying(), ONES)[0], 2 * ONES)
    assert_array_equal(ts.tensor(copying()).numpy(), ONES)
    with pytest.raises(ts.Error, match=r"output 'total' .* gives a copy"):
        arithmetic(ONES, ONES, copying(), ONES.copy())
    with pytest.raises(ts.Error, match="gives a copy"):
        ts.from_dlpack(copying())


@pytest.mark.parametrize("wrap", [lambda x: x, ts.from_dlpack])
def test_a_read_only_tensor_is_no_output(arithmetic, wrap):
    fixed = Producer()
    fixed.array.flags.writeable = False
    with pytest.raises(ts.Error, match="read-only"):
        arithmetic(ONES, ONES, wrap(fixed), ONES.copy())
    assert_array_equal(arithmetic(wrap(fixed), ONES)[0], 2 * ONES)


def test_another_major_version_is_not_read(arithmetic):
    for use in (ts.from_dlpack, ts.tensor, lambda x: arithmetic(x, ONES)):
        with pytest.raises(ts.Error, match="DLPack version 2, expected 1"):
            use(Producer(major=2))


def test_a_capsule_that_was_consumed_is_not_read(arithmetic):
    np.from_dlpack(spent := Capsule.of(ONES, "it"))
    with pytest.raises(ts.Error, match="used up"):
        arithmetic(spent, ONES)


@pytest.mark.parametrize("device", HOST_MEMORY.values(), ids=HOST_MEMORY)
def test_memory_that_the_host_can_address(arithmetic, device):
    total = Producer(device)
    arithmetic(Producer(device), ONES, total, ONES.copy())
    assert_array_equal(total.array, 2 * ONES)
    assert np.shares_memory(ts.from_dlpack(total), total.array)

    # A caller in C passes the type as it is.
    function = arithmetic["both"]
    instance, signature = function._image.instance, function._signature
    given = [ONES, 4 * ONES, total.array, ONES.copy()]
    arguments = Arguments.typed(given, signature.parameters, signature.is_output)
    for value in arguments.values:
        ctypes.cast(value.payload.pointer, ctypes.POINTER(abi.Tensor))[0].device.type = device
    assert instance.library.call(instance.handle, 0, arguments.values, 4, None) == 0
    assert_array_equal(total.array, 5 * ONES)


def called(function, out):
    function(ONES, ONES, out, ONES.copy())


WRITES = {
    "call": called,
    "general route": lambda f, out: f(ONES.tolist(), ONES, out, ONES.copy()),
    "view": lambda f, out: called(f, out[:]),
    "shared": lambda f, out: called(f, ts.from_dlpack(out)),
    "shared twice": lambda f, out: called(f, ts.from_dlpack(ts.from_dlpack(out))),
    "copyfrom": lambda f, out: ts.from_dlpack(out).copyfrom(2 * ONES),
    "timer": lambda f, out: called(f.time_evaluator("both", number=1), ts.from_dlpack(out)),
}


@pytest.mark.parametrize("write", WRITES)
def test_torch_learns_of_writes(arithmetic, write):
    torch = pytest.importorskip("torch")
    weight, saved = torch.ones(2, 3, requires_grad=True), torch.zeros(2, 3)
    for _ in range(2):  # A function's first call with PyTorch's tensors takes another route.
        loss = (weight * saved).sum()
        arithmetic(saved, saved)
        loss.backward(retain_graph=True)
        WRITES[write](arithmetic, saved)
        assert_array_equal(saved, 2 * ONES)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_no_gradient_passes_through_what_was_overwritten(arithmetic):
    torch = pytest.importorskip("torch")
    weight = torch.ones(4, 3, requires_grad=True)
    called(arithmetic, weight[2:])
    called(arithmetic, (hidden := weight + 1)[:2])
    with pytest.raises(RuntimeError, match="has no gradient"):
        hidden.sum().backward()
    weight.square().sum().backward()
    assert weight.grad[:, 0].tolist() == [2, 2, 4, 4]
    with torch.inference_mode():
        called(arithmetic, out := torch.zeros(2, 3))
    assert_array_equal(out, 2 * ONES)
