"""The memory that a client allocates, and tensors that are known to lie inside it."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, NamedTuple

from tensorsmith.errors import BoundsError
from tensorsmith.rpc.packets import Descriptor, Packet, Place
from tensorsmith.runtime import abi

if TYPE_CHECKING:
    from tensorsmith.rpc.server.devices import GpuMemory

HOST = Place(abi.CPU, 0)
_ALIGNMENT = 64


class Memory:
    """Zeroed bytes on the host."""

    place = HOST

    def __init__(self, size: int) -> None:
        self.size = size
        block = bytearray(size + _ALIGNMENT)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        start = -address % _ALIGNMENT
        self._view = memoryview(block)[start : start + size]
        self.address = address + start

    def read(self, offset: int, size: int) -> memoryview:
        return self._view[offset : offset + size]

    def write(self, offset: int, source: Packet | memoryview) -> None:
        if isinstance(source, Packet):
            source.read_into(self._view[offset : offset + source.left])
        else:
            self._view[offset : offset + len(source)] = source


class View(NamedTuple):
    """A client's tensor, with the memory that its handle stands for."""

    memory: Memory | GpuMemory
    descriptor: Descriptor

    def start_of(self, size: int) -> int:
        """The tensor's offset, if `size` bytes from there are inside its memory."""
        offset = self.descriptor.offset
        if offset + size > self.memory.size:
            raise BoundsError(
                f"{size:,} bytes at the offset {offset:,} do not fit "
                f"in an allocation of {self.memory.size:,}"
            )
        return offset

    def for_library(self) -> abi.Tensor:
        _, _, dtype, shape, _ = self.descriptor
        offset, sizes = self.start_of(self.descriptor.nbytes), (ctypes.c_int64 * len(shape))(*shape)
        device, element = abi.Device(*self.memory.place), abi.DataType(*dtype)
        return abi.Tensor(self.memory.address, device, len(shape), element, sizes, None, offset)
