"""A client's library, called through its C interface."""

from __future__ import annotations

import ctypes
import itertools
import json
import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    UnknownNameError,
    UnsupportedError,
)
from tensorsmith.common.files import open_file
from tensorsmith.rpc import limits
from tensorsmith.rpc.packets import Descriptor, ElementType, Packet
from tensorsmith.rpc.server.session_devices import HOST, Devices, Memory, View
from tensorsmith.runtime import abi
from tensorsmith.runtime.description import read_description
from tensorsmith.runtime.loader import Instance
from tensorsmith.runtime.timing import Plan

_MOST_FLUSHED_BYTES = 1 << 30


class Library:
    def __init__(self, name: str, threads: int | None) -> None:
        with open_file(name) as file:
            self.description = read_description(file, name)
            self.instance = Instance(file, name, self.description, threads)
        names = [function["name"] for function in self.description["functions"]]
        self._numbers = {"main": 0} | {name: at for at, name in enumerate(names)}

    def kernel(self, name: str) -> Kernel | None:
        return Kernel(self.instance, self._numbers[name]) if name in self._numbers else None

    def metadata(self, name: str) -> str | None:
        if name not in self._numbers:
            return None
        return json.dumps(self.description["functions"][self._numbers[name]])

    def describe(self) -> str:
        return json.dumps(self.description)

    def threads(self) -> int:
        return int(self.instance.library.threads(self.instance.handle))

    def load_params(self, source: Packet) -> None:
        data = source.contents()
        if self.instance.library.load_params(self.instance.handle, data, len(data)):
            raise self.instance.error()


class Kernel:
    """A function of a library."""

    def __init__(self, instance: Instance, number: int) -> None:
        self._instance = instance
        self._number = number

    def bind(self, arguments: Sequence[Any]) -> Callable[[], None]:
        """A call with every parameter, which can be made again while its tensors are there."""
        return partial(self._checked, self._bound(self._instance.library.call, arguments), None)

    def run(self, devices: Devices, inputs: Sequence[Any]) -> list[View]:
        """Call with the inputs only. Gives the outputs, on the GPU if an input is there."""
        places = (item.memory.place for item in inputs if isinstance(item, View))
        place = next((place for place in places if place != HOST), HOST)
        outputs: dict[int, View] = {}

        def allocate(_user: int, output: int, dtype: Any, ndim: int, shape: Any) -> int | None:
            element = ElementType(dtype.code, dtype.bits, dtype.lanes)
            descriptor = Descriptor(0, place, element, tuple(shape[:ndim]))
            try:
                memory = devices.allocate(place, descriptor.nbytes)
            except (MemoryError, Error):
                return None
            outputs[output] = View(memory, descriptor)
            return memory.address

        allocator = ctypes.pointer(abi.Allocator(abi.Allocate(allocate)))
        if (table := self._instance.devices) and place != HOST:
            options = abi.CallOptions(
                ctypes.sizeof(abi.CallOptions), place.number, 0, allocator, True
            )
            self._checked(self._bound(table.call, inputs), options)
        else:
            self._checked(self._bound(self._instance.library.call, inputs), allocator)
        return [outputs[at] for at in sorted(outputs)]

    def stopwatch(self, arguments: Sequence[Any]) -> Callable[[int], float]:
        """A function that gives the seconds of so many calls."""
        call, seconds = self._bound(self._instance.library.time, arguments), ctypes.c_double()

        def seconds_for(number: int) -> float:
            self._checked(call, number, seconds)
            return seconds.value

        return seconds_for

    def _bound(self, function: Any, arguments: Sequence[Any]) -> Callable[..., int]:
        values = _values(arguments)
        return partial(function, self._instance.handle, self._number, values, len(values))

    def _checked(self, call: Callable[..., int], *rest: Any) -> None:
        if call(*rest):
            raise self._instance.error()


def _values(arguments: Sequence[Any]) -> Any:
    values: Any = (abi.Value * len(arguments))()
    values.alive = []
    for position, (value, item) in enumerate(zip(values, arguments, strict=True)):
        if isinstance(item, View):
            values.alive += [tensor := item.for_library(), item.memory]
            value.tag, value.payload.pointer = abi.TAG_TENSOR, ctypes.addressof(tensor)
        elif isinstance(item, float):
            value.tag, value.payload.real = abi.TAG_FLOAT, item
        elif isinstance(item, int):
            value.tag, value.payload.integer = abi.TAG_INT, item
        elif item is not None:
            raise ArgumentTypeError(f"argument {position} is neither a tensor nor a number")
    return values


def evaluator(library: Library, name: str, *settings: Any) -> Callable[..., bytes]:
    """TVM's time evaluator. Its result is a double for each repeat, the seconds of one call."""
    # The library knows its device, and `Plan` copes with a clock that reads zero.
    _type, _index, number, repeat, least_ms, _zeros, pause_ms, per_pause, flushed, before = settings
    if (kernel := library.kernel(name)) is None:
        raise UnknownNameError(f"there is no function {name!r}")
    plan = Plan(number, repeat, least_ms)
    if before:
        raise UnsupportedError(f"this server cannot run {before!r} before each repeat")
    if repeat > limits.REPEATS:
        raise ArgumentError(f"repeat is {repeat:,}, expected {limits.REPEATS:,} at most")
    if not 0 <= pause_ms < 1e9 or not 0 <= flushed <= _MOST_FLUSHED_BYTES:
        raise ArgumentError(f"cannot pause {pause_ms} ms and flush {flushed:,} bytes")

    def evaluate(*arguments: Any) -> bytes:
        stopwatch, runs = kernel.stopwatch(arguments), itertools.count()
        one, other = Memory(flushed), Memory(flushed)

        def seconds_for(calls: int) -> float:
            if (run := next(runs)) and pause_ms and run % max(per_pause, 1) == 0:
                time.sleep(pause_ms / 1e3)
            one.write(0, other.read(0, other.size))
            return stopwatch(calls)

        stopwatch(1)
        results = plan.measure(seconds_for).results
        return struct.pack(f"<{len(results)}d", *results)

    return evaluate
