"""A session's devices, and the memory that a client allocates on them.

It reaches a GPU through the first library that it loads for that kind.
"""

from __future__ import annotations

import ctypes
import json
import os
import weakref
from typing import NamedTuple

from tensorsmith.common.errors import (
    ArgumentError,
    BoundsError,
    ExecutionError,
    OutOfMemoryError,
    UnsupportedError,
)
from tensorsmith.rpc.packets import Attribute, Descriptor, Packet, Place
from tensorsmith.runtime import abi
from tensorsmith.runtime.gpu_driver import Driver, require_driver
from tensorsmith.runtime.loader import Instance

HOST = Place(abi.CPU, 0)
_ALIGNMENT = 64

_BYTE = abi.DataType(abi.TYPE_CODES["uint"], 8, 1)
_ALL_OPENCL_DEVICES = 0xFFFFFFFF
_MOST_PLATFORMS = 64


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


class Devices:
    """A session cannot hold more of the host's memory than there is."""

    def __init__(self) -> None:
        self._room = _physical_bytes()
        self._drivers: dict[int, Driver] = {}

    def adopt(self, instance: Instance) -> None:
        if table := instance.devices:
            self._drivers.setdefault(table.type, Driver(instance, table))

    def allocate(self, place: Place, size: int) -> Memory | GpuMemory:
        if not 0 <= size < 2**63:
            raise OutOfMemoryError(f"cannot allocate {size:,} bytes")
        if place.type == abi.CPU:
            return self.on_host(size)
        if not self._exists(place):
            raise UnsupportedError(f"the server has no device {_name(place)}")
        return GpuMemory(self, place, size)

    def on_host(self, size: int) -> Memory:
        if size > self._room:
            raise OutOfMemoryError(f"cannot allocate {size:,} bytes; {self._room:,} are left")
        memory = Memory(size)
        self._room -= size
        weakref.finalize(memory, self._regain, size)
        return memory

    def driver(self, place: Place) -> Driver:
        if place.type not in self._drivers:
            hint = "load a library that was compiled for it"
            raise ArgumentError(f"nothing in this session uses {_name(place)}", hint=hint)
        return self._drivers[place.type]

    def has_driver(self, place: Place) -> bool:
        return place.type in self._drivers

    def synchronize(self, place: Place, _stream: object) -> None:
        if self.has_driver(place):
            self.driver(place).synchronize(place.number)

    def attribute(self, place: Place, kind: int) -> int | str | None:
        if kind == Attribute.EXISTS:
            return int(self._exists(place))
        if place.type == abi.CPU:
            return None
        info = self.driver(place).info(place.number)
        known: dict[int, int | str] = {
            Attribute.THREADS: info.max_threads,
            Attribute.WARP: info.warp_size,
            Attribute.SHARED_BYTES: info.max_shared_bytes,
            Attribute.VERSION: f"{info.version_major}.{info.version_minor}",
            Attribute.NAME: info.name.decode(errors="replace"),
            Attribute.MULTIPROCESSORS: info.multiprocessors,
            Attribute.BLOCK: json.dumps(info.max_block[:]),
            Attribute.MEMORY_BYTES: info.memory_bytes,
        }
        return known.get(kind)

    def _exists(self, place: Place) -> bool:
        if place.type not in abi.GPUS:
            return place.type == abi.CPU
        if self.has_driver(place):
            return bool(0 <= place.number < self.driver(place).table.count())
        return 0 <= place.number < _count_without_library(place.type)

    def _regain(self, size: int) -> None:
        self._room += size


class GpuMemory:
    """Clients may allocate before they load a library. Until then the bytes wait on the host."""

    def __init__(self, devices: Devices, place: Place, size: int) -> None:
        self.place = place
        self.size = size
        self._devices = devices
        self._data = ctypes.c_void_p()
        self._waiting: Memory | None = None
        if devices.has_driver(place):
            self._allocate()
        else:
            self._waiting = devices.on_host(size)

    @property
    def address(self) -> int:
        if waiting := self._waiting:
            self._allocate()
            self._copy(waiting, 0, is_upload=True)
            self._waiting = None
        return self._data.value or 0

    def read(self, offset: int, size: int) -> memoryview:
        if self._waiting:
            return self._waiting.read(offset, size)
        self._copy(staged := self._devices.on_host(size), offset, is_upload=False)
        return staged.read(0, size)

    def write(self, offset: int, source: Packet | memoryview) -> None:
        if self._waiting:
            self._waiting.write(offset, source)
            return
        staged = self._devices.on_host(source.left if isinstance(source, Packet) else len(source))
        staged.write(0, source)
        self._copy(staged, offset, is_upload=True)

    def _allocate(self) -> None:
        driver, data = self._devices.driver(self.place), ctypes.c_void_p()
        driver.check(driver.table.allocate(self.place.number, self.size, data))
        weakref.finalize(self, driver.release, self.place.number, data)
        self._data = data

    def _copy(self, staged: Memory, offset: int, *, is_upload: bool) -> None:
        shape = (ctypes.c_int64 * 1)(staged.size)
        here = abi.Tensor(staged.address, abi.Device(*HOST), 1, _BYTE, shape)
        there = abi.Tensor(self._data, abi.Device(*self.place), 1, _BYTE, shape, None, offset)
        driver = self._devices.driver(self.place)
        driver.check(driver.table.copy(*((here, there) if is_upload else (there, here)), None))


def _name(place: Place) -> str:
    return f"{abi.DEVICE_NAMES.get(place.type, f'of type {place.type}')}({place.number})"


def _physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _count_without_library(device_type: int) -> int:
    try:
        driver = require_driver(abi.DEVICE_NAMES[device_type])
    except ExecutionError:
        return 0
    count = ctypes.c_uint32()
    if device_type == abi.METAL:
        return 1
    if device_type == abi.CUDA:
        return (
            0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
        )
    platforms, kinds = (ctypes.c_void_p * _MOST_PLATFORMS)(), ctypes.c_uint64(_ALL_OPENCL_DEVICES)
    driver.clGetPlatformIDs(_MOST_PLATFORMS, platforms, None)
    return sum(
        0 if driver.clGetDeviceIDs(platform, kinds, 0, None, ctypes.byref(count)) else count.value
        for platform in map(ctypes.c_void_p, filter(None, platforms))
    )
