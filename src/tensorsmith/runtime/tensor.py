"""Tensors, on the host or on a GPU."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    OutOfMemoryError,
    ShapeError,
)
from tensorsmith.runtime import abi, dlpack, gpu
from tensorsmith.runtime.autograd import is_torch, note_write
from tensorsmith.runtime.device import Device, cpu, require_local

_ALIGNMENT = 64


class Tensor:
    """An array that compiled functions read and write in place.

    Make one with `tensor`, `empty` or `from_dlpack`. `numpy()` copies it, while `np.asarray` and
    any framework's `from_dlpack` share its memory.
    """

    __slots__ = ("_array", "_in_torch")

    def __init__(self, array: NDArray[Any]) -> None:
        self._array: NDArray[Any] | None = array
        self._in_torch: Any = None  # the same elements, if they are a tensor of PyTorch's

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if self._array is None:
            raise ArgumentError(
                "this tensor was lent to a global function, and that call has returned",
                hint="keep a copy from `numpy()` instead",
            )
        return np.asarray(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.export_array(self.__array__(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return abi.CPU, 0

    def __repr__(self) -> str:
        if self._array is None:
            return "<tensorsmith.Tensor, no longer lent>"
        return f"<tensorsmith.Tensor {self.dtype}{list(self.shape)}, {self.device}>\n{self._array}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.__array__().shape

    @property
    def dtype(self) -> str:
        return str(self.__array__().dtype.name)

    @property
    def device(self) -> Device:
        return cpu()

    def numpy(self) -> NDArray[Any]:
        """A copy of the elements."""
        return self.__array__().copy()

    def copyfrom(self, source: ArrayLike | Tensor) -> Tensor:
        """Overwrite the elements with those of `source`, which has the same shape."""
        target, array = self.__array__(), as_array(source)
        if array.shape != target.shape:
            raise ShapeError(f"cannot copy shape {array.shape} into shape {target.shape}")
        if not target.flags.writeable:
            raise ArgumentError("the tensor is read-only")
        if target.dtype.kind in "biu" and array.dtype.kind not in "biu" and array.size:
            raise ArgumentTypeError(f"cannot copy {array.dtype} into {target.dtype} without loss")
        self._note_write()
        np.copyto(target, array, casting="unsafe")
        return self

    def _note_write(self) -> None:
        if self._in_torch is not None:
            note_write(self._in_torch)

    def _argument(self) -> Any:
        """What stands for it in a call."""
        return self.__array__() if self._in_torch is None else self._in_torch


class GpuTensor(Tensor):
    """`numpy()` and `np.asarray` copy it to the host, and DLPack shares it where it is."""

    __slots__ = ("_memory",)

    def __init__(self, memory: gpu.Memory) -> None:
        self._memory, self._in_torch = memory, None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError(f"a tensor on {self.device} can only be copied to the host")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        here = self.__dlpack_device__()
        wanted = tuple(options.get("dl_device") or here)
        if wanted[0] == abi.OPENCL:
            # TVM would misread the handle, and PyTorch frees such a capsule twice.
            raise BufferError(
                f"a tensor on {Device(*wanted)} cannot be shared; `numpy()` copies it"
            )
        if wanted == here and not options.get("copy"):
            return self._memory.export(options.get("stream"), options.get("max_version"))
        if options.get("copy") is False or wanted[0] not in abi.DEVICE_NAMES:
            raise BufferError(f"a tensor on {self.device} cannot be shared with {Device(*wanted)}")
        stream = options.get("stream") if wanted[0] == abi.CUDA else None
        moved = tensor(self, Device(*wanted))
        return moved.__dlpack__(stream=stream, max_version=options.get("max_version"))

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._memory.tensor.device
        return device.type, device.index

    def __repr__(self) -> str:
        return f"<tensorsmith.Tensor {self.dtype}{list(self.shape)}, {self.device}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._memory.tensor.shape[: self._memory.tensor.ndim])

    @property
    def dtype(self) -> str:
        return abi.dtype_name(self._memory.tensor.dtype)

    @property
    def device(self) -> Device:
        return Device(*self.__dlpack_device__())

    def numpy(self) -> NDArray[Any]:
        array = np.asarray(empty(self.shape, self.dtype))
        gpu.copy(self._memory.use_on(0), abi.describe_array(array))
        return array

    def copyfrom(self, source: ArrayLike | Tensor) -> Tensor:
        if self._memory.is_read_only:
            raise ArgumentError("the tensor is read-only")
        self._note_write()
        if (place := dlpack.gpu_of(source)) and place[0] == self.device.device_type:
            source = other = _share_on_gpu(source)
            if (other.shape, other.dtype) == (self.shape, self.dtype):
                gpu.copy(other._memory.use_on(0), self._memory.use_on(0))
                # Its framework may reuse the source as soon as this returns.
                self.device.sync()
                return self
        array, wanted = as_array(source), (self.shape, abi.numpy_dtype(self.dtype), True)
        if (array.shape, array.dtype, array.flags.c_contiguous) != wanted:
            array = np.asarray(empty(self.shape, self.dtype).copyfrom(array))
        gpu.copy(abi.describe_array(array), self._memory.use_on(0))
        return self


def _share_on_gpu(source: Any, *, must_share: bool = False) -> GpuTensor:
    if isinstance(source, GpuTensor):
        return source
    memory = gpu.Memory.share(source, must_share=must_share)
    _element_type(abi.dtype_name(memory.tensor.dtype))
    return GpuTensor(memory)


def as_array(source: Any) -> NDArray[Any]:
    """`source` as an array of numbers, in its own memory where possible."""
    if hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray | Tensor):
        on_gpu = dlpack.gpu_of(source)
        return _share_on_gpu(source).numpy() if on_gpu else dlpack.import_array(source)
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise ArgumentError(f"cannot make an array: {error}") from None
    _element_type(array.dtype)
    return array


def _element_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        name = dtype if dtype == "bfloat16" else np.dtype(dtype).name
    except TypeError:
        name = None
    if name not in abi.DTYPES:
        hint = f"the dtypes are {', '.join(abi.DTYPES)}"
        raise ArgumentTypeError(f"a tensor cannot have dtype {dtype}", hint=hint)
    return abi.numpy_dtype(name)


def empty(
    shape: int | Sequence[int], dtype: DTypeLike = "float32", device: Device | None = None
) -> Tensor:
    """A dense tensor, aligned to a cache line, whose elements are not set."""
    if not isinstance(device, Device):
        require_local(device)
    element = _element_type(dtype)
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise ArgumentTypeError(f"a shape is a tuple of integers, got {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ShapeError(f"the shape {sizes} has a negative size")
    return allocate(device or cpu(), sizes, element)


@singledispatch
def allocate(device: Device, sizes: tuple[int, ...], element: np.dtype[Any]) -> Tensor:
    """What `empty` ends in. Remote devices register their own."""
    if device.device_type in abi.GPUS:
        place = abi.Device(device.device_type, device.device_id)
        return GpuTensor(gpu.Memory.allocate(place, sizes, element))
    require_local(device)
    length = element.itemsize * int(np.prod(sizes, dtype=object))
    try:
        block = np.empty(length + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        return Tensor(block[start : start + length].view(element).reshape(sizes))
    except (MemoryError, ValueError):
        raise OutOfMemoryError(f"cannot allocate {element}{list(sizes)}") from None


def tensor(data: ArrayLike | Tensor, device: Device | None = None) -> Tensor:
    """A copy of `data` on `device`."""
    source = _share_on_gpu(data) if dlpack.gpu_of(data) else as_array(data)
    return empty(source.shape, source.dtype, device).copyfrom(source)


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of `source`, which is anything with `__dlpack__`."""
    if not hasattr(source, "__dlpack__"):
        raise ArgumentTypeError(f"{type(source).__name__} does not support DLPack")
    if dlpack.gpu_of(source):
        result: Tensor = _share_on_gpu(source, must_share=True)
    else:
        is_ours = isinstance(source, np.ndarray | Tensor)
        array = as_array(source) if is_ours else dlpack.import_array(source, must_share=True)
        _element_type(array.dtype)
        result = Tensor(array)
    result._in_torch = source.detach() if is_torch(source) else getattr(source, "_in_torch", None)
    return result
