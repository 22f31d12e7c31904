"""A session's devices, and the tensors that live on them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tensorsmith.rpc import wire_names
from tensorsmith.rpc.client.connection import Connection
from tensorsmith.rpc.packets import (
    U64,
    Attribute,
    Code,
    Descriptor,
    ElementType,
    Handle,
    Place,
    Stream,
    encode,
    frame,
)
from tensorsmith.runtime import abi
from tensorsmith.runtime.device import Device
from tensorsmith.runtime.tensor import Tensor, allocate, as_array

_NUMBERS = {
    "multiprocessors": Attribute.MULTIPROCESSORS,
    "warp_size": Attribute.WARP,
    "memory_bytes": Attribute.MEMORY_BYTES,
    "max_shared_bytes": Attribute.SHARED_BYTES,
    "max_threads": Attribute.THREADS,
}


@dataclass(frozen=True, repr=False)
class SessionDevice(Device):
    """`ts.tensor` and `ts.empty` take it, as they take a device of this machine."""

    connection: Connection = field(kw_only=True)

    def __repr__(self) -> str:
        return f"<{Device(*self.place)} of {self.connection.peer}>"

    @property
    def place(self) -> Place:
        return Place(self.device_type, self.device_id)

    @property
    def exist(self) -> bool:
        return bool(self.connection.system_call(Code.ATTRIBUTE, self.place, Attribute.EXISTS))

    def sync(self) -> None:
        """Wait for the device's work."""
        self.connection.system_call(Code.SYNCHRONIZE, self.place, Handle(0))

    def _info(self) -> abi.DeviceInfo:
        if self.device_type not in abi.GPUS:
            raise ArgumentError(f"{self!r} is not a GPU")
        ask = partial(self.connection.system_call, Code.ATTRIBUTE, self.place)
        major, minor, *_ = *map(int, re.findall(r"\d{1,9}", str(ask(Attribute.VERSION)))), 0, 0
        info = abi.DeviceInfo(0, major, minor, name=str(ask(Attribute.NAME)).encode()[:255])
        for name, kind in _NUMBERS.items():
            setattr(info, name, self.connection.expect(ask(kind) or 0, int))
        return info

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> RemoteTensor:
        if self.device_type == abi.OPENCL and not self.connection.find(wire_names.RUN):
            cause = f"{self.connection.peer} is one of TVM's, whose OpenCL tensors are its own"
            raise UnsupportedError(cause, hint="use `cpu()`, whose tensors a library copies")
        if max(shape, default=0) >= 2**63:
            raise ArgumentError(f"cannot allocate {dtype}{list(shape)}")
        connection, wanted = self.connection, _describe(self, 0, shape, dtype)
        memory = connection.expect(connection.system_call(Code.ALLOCATE, wanted, None), Handle)
        return RemoteTensor(self, memory.number, shape, dtype)


allocate.register(SessionDevice, SessionDevice.allocate)


class RemoteTensor(Tensor):
    """A tensor in a server's memory. `numpy()` and `copyfrom` move its elements."""

    def __init__(
        self, device: SessionDevice, memory: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.connection = device.connection
        self.descriptor = _describe(device, memory, shape, dtype)
        self.encoded = encode(self.descriptor)
        self._device = device
        self._dtype = dtype
        self.connection.discard_with(self, Code.FREE, device.place, Handle(memory))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError(f"a tensor on {self._device} cannot be shared, only copied")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError(f"it is on {self._device}; `numpy()` copies it here")

    def __dlpack_device__(self) -> tuple[int, int]:
        raise ArgumentTypeError(f"a tensor on {self._device} cannot be shared, only copied")

    def __repr__(self) -> str:
        return f"<tensorsmith.Tensor {self.dtype}{list(self.shape)}, {self._device}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.descriptor.shape

    @property
    def dtype(self) -> str:
        return str(self._dtype.name)

    @property
    def device(self) -> SessionDevice:
        return self._device

    def numpy(self) -> NDArray[Any]:
        array = np.empty(self.shape, self._dtype)
        if array.size:
            self.connection.exchange(frame(Code.READ, self._span), into=_bytes_of(array))
        return array

    def copyfrom(self, source: ArrayLike | Tensor) -> RemoteTensor:
        array = as_array(source)
        if (array.shape, array.dtype, array.flags.c_contiguous) != (self.shape, self._dtype, True):
            array = np.asarray(Tensor(np.empty(self.shape, self._dtype)).copyfrom(array))
        if array.size:
            request = frame(Code.WRITE, self._span, array.nbytes)
            self.connection.exchange(request, Stream.of(_bytes_of(array)))
        return self

    @property
    def _span(self) -> bytes:
        return self.descriptor.encode() + U64.pack(self.descriptor.nbytes)


def _describe(
    device: SessionDevice, memory: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Descriptor:
    element = abi.data_type(dtype)
    assert element is not None
    return Descriptor(memory, device.place, ElementType(element.code, element.bits, 1), shape)


def _bytes_of(dense: NDArray[Any]) -> memoryview:
    return dense.reshape(-1).view(np.uint8).data
