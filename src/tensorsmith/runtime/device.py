"""The devices of this machine."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorsmith.common.errors import (
    ArgumentError,
    ExecutionError,
)
from tensorsmith.runtime import abi, gpu
from tensorsmith.runtime.gpu_driver import Driver


@dataclass(frozen=True)
class Device:
    """A place for tensors, numbered as in DLPack."""

    device_type: int
    device_id: int = 0

    def __repr__(self) -> str:
        if self.device_type in abi.DEVICE_NAMES:
            return f"{abi.DEVICE_NAMES[self.device_type]}({self.device_id})"
        return f"Device({self.device_type}, {self.device_id})"

    @property
    def exist(self) -> bool:
        """Whether this machine has the device, and a driver for it."""
        if self.device_type not in abi.GPUS:
            return self.device_type == abi.CPU
        try:
            return bool(0 <= self.device_id < gpu.drivers[self.device_type].table.count())
        except ExecutionError:
            return False

    def sync(self) -> None:
        """Wait for the device's work."""
        if self.device_type != abi.CPU:
            self._driver().synchronize(self.device_id)

    @property
    def device_name(self) -> str:
        return str(self._info().name.decode(errors="replace"))

    @property
    def compute_version(self) -> str:
        """CUDA's compute capability or OpenCL's version, such as "8.0"."""
        info = self._info()
        return f"{info.version_major}.{info.version_minor}"

    @property
    def total_global_memory(self) -> int:
        return int(self._info().memory_bytes)

    @property
    def max_threads_per_block(self) -> int:
        return int(self._info().max_threads)

    @property
    def max_shared_memory_per_block(self) -> int:
        return int(self._info().max_shared_bytes)

    @property
    def multi_processor_count(self) -> int | None:
        """None if the driver does not say."""
        return self._info().multiprocessors or None

    @property
    def warp_size(self) -> int | None:
        """None if the driver does not say."""
        return self._info().warp_size or None

    def _info(self) -> abi.DeviceInfo:
        return self._driver().info(self.device_id)

    def _driver(self) -> Driver:
        if type(self) is not Device or self.device_type not in abi.GPUS:
            raise ArgumentError(f"{self!r} is not a GPU of this machine")
        return gpu.drivers[self.device_type]


def cpu(device_id: int = 0) -> Device:
    """The processor and its memory."""
    return Device(abi.CPU, device_id)


def cuda(device_id: int = 0) -> Device:
    """An NVIDIA GPU."""
    return Device(abi.CUDA, _index(device_id))


def opencl(device_id: int = 0) -> Device:
    """An OpenCL device. Those of all platforms are numbered together, with GPUs first."""
    return Device(abi.OPENCL, _index(device_id))


def metal(device_id: int = 0) -> Device:
    """An Apple GPU."""
    return Device(abi.METAL, _index(device_id))


def _index(device_id: int) -> int:
    if not isinstance(device_id, int | np.integer) or not 0 <= device_id < 2**31:
        raise ArgumentError(f"a device's index is a whole number, got {device_id!r}")
    return int(device_id)


def require_local(device: Device | None) -> None:
    if device is not None and not (
        type(device) is Device and device.device_type in abi.DEVICE_NAMES
    ):
        hint = "use ts.cpu(), ts.cuda(), ts.opencl() or ts.metal()"
        raise ArgumentError(f"{device!r} is not a device that is available", hint=hint)
