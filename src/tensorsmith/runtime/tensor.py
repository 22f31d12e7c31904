"""Devices, and the tensors that live on them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tensorsmith.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, ShapeError
from tensorsmith.runtime import abi, dlpack

_ALIGNMENT = 64


@dataclass(frozen=True)
class Device:
    """A place for tensors, numbered as in DLPack."""

    device_type: int
    device_id: int = 0

    def __repr__(self) -> str:
        if self.device_type == abi.CPU:
            return f"cpu({self.device_id})"
        return f"Device({self.device_type}, {self.device_id})"

    def _empty(self, sizes: tuple[int, ...], element: np.dtype[Any]) -> Tensor:
        """What `empty` ends in. A remote device has its own."""
        require_cpu(self)
        length = element.itemsize * int(np.prod(sizes, dtype=object))
        try:
            block = np.empty(length + _ALIGNMENT, np.uint8)
            start = -block.ctypes.data % _ALIGNMENT
            return Tensor(block[start : start + length].view(element).reshape(sizes))
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"cannot allocate {element}{list(sizes)}") from None


def cpu(device_id: int = 0) -> Device:
    """The processor and its memory."""
    return Device(abi.CPU, device_id)


def require_cpu(device: Device | None) -> None:
    if device is not None and not (type(device) is Device and device.device_type == abi.CPU):
        raise ArgumentError(f"{device!r} is not a device that is available", hint="use ts.cpu()")


class Tensor:
    """An array that compiled functions read and write in place.

    Make one with `tensor`, `empty` or `from_dlpack`. `numpy()` copies it, while `np.asarray` and
    any framework's `from_dlpack` share its memory.
    """

    __slots__ = ("_array",)

    def __init__(self, array: NDArray[Any]) -> None:
        self._array: NDArray[Any] | None = array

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
        np.copyto(target, array, casting="unsafe")
        return self


def as_array(source: Any) -> NDArray[Any]:
    """`source` as an array of numbers, in its own memory where possible."""
    if hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray | Tensor):
        return dlpack.import_array(source)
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
        require_cpu(device)
    element = _element_type(dtype)
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise ArgumentTypeError(f"a shape is a tuple of integers, got {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ShapeError(f"the shape {sizes} has a negative size")
    return (device or cpu())._empty(sizes, element)


def tensor(data: ArrayLike | Tensor, device: Device | None = None) -> Tensor:
    """A copy of `data` on `device`."""
    array = as_array(data)
    return empty(array.shape, array.dtype, device).copyfrom(array)


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of `source`, which is anything with `__dlpack__`."""
    if not hasattr(source, "__dlpack__"):
        raise ArgumentTypeError(f"{type(source).__name__} does not support DLPack")
    array = as_array(source)
    _element_type(array.dtype)
    return Tensor(array)
