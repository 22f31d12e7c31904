"""What a client can ask for: the system calls, the named functions, and the handles between."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

from tensorsmith._version import __version__
from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    OutOfMemoryError,
    UnsupportedError,
)
from tensorsmith.common.target import Target, processor_model, this_machine
from tensorsmith.rpc import limits, wire_names
from tensorsmith.rpc.packets import Code, Descriptor, ElementType, Handle, Packet, Place
from tensorsmith.rpc.server import folder
from tensorsmith.rpc.server.library import Kernel, Library, evaluator
from tensorsmith.rpc.server.session_devices import Devices, GpuMemory, Memory, View

_STREAM = Handle | None


class Function(NamedTuple):
    """A function that checks the types of its arguments, since they come from the network."""

    run: Callable[..., Any]
    types: Sequence[Any] = ()

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) != len(self.types):
            raise ArgumentTypeError(f"expected {len(self.types)} arguments, got {len(arguments)}")
        for position, (item, wanted) in enumerate(zip(arguments, self.types, strict=True)):
            if not isinstance(item, wanted):
                raise ArgumentTypeError(f"argument {position} cannot be {_kind(type(item))}")
        return self.run(*arguments)


class Service:
    """A handle is a number in a table, and is never used for another thing."""

    def __init__(self) -> None:
        self._table: dict[int, Any] = {}
        self._numbers = itertools.count(1)
        self._devices = devices = Devices()
        self._functions = {
            wire_names.UPLOAD: Function(folder.upload, (str, Packet)),
            wire_names.DOWNLOAD: Function(folder.download, (str,)),
            wire_names.REMOVE: Function(folder.remove, (str,)),
            wire_names.LOAD: Function(self._load, (str,)),
            wire_names.GET_FUNCTION: Function(_member, (Library, str, int)),
            wire_names.METADATA: Function(lambda x, name, _: x.metadata(name), (Library, str, int)),
            wire_names.EVALUATOR: Function(evaluator, (Library, str, *[int] * 9, str)),
            wire_names.MACHINE: Function(_machine),
            wire_names.LOAD_WITH_THREADS: Function(self._load, (str, int)),
            wire_names.THREADS: Function(Library.threads, (Library,)),
            wire_names.RUN: self._run,
        }
        self.system_calls: dict[int, Function] = {
            Code.FIND: Function(self._find, (str,)),
            Code.RELEASE: Function(self._release, (Handle,)),
            Code.SELECT_DEVICE: Function(_nothing, (Place,)),
            Code.ATTRIBUTE: Function(devices.attribute, (Place, int)),
            Code.ALLOCATE_BYTES: Function(self._allocate, (Place, int, int, ElementType)),
            Code.FREE: Function(lambda _, handle: self._release(handle), (Place, Handle)),
            Code.SYNCHRONIZE: Function(devices.synchronize, (Place, _STREAM)),
            Code.COPY: Function(self._copy, (Descriptor, Descriptor, _STREAM)),
            Code.ALLOCATE: Function(self._allocate_tensor, (Descriptor, str | None)),
            # The default stream is the only one.
            Code.CREATE_STREAM: Function(lambda _: Handle(0), (Place,)),
            Code.FREE_STREAM: Function(_nothing, (Place, _STREAM)),
            Code.SET_STREAM: Function(_nothing, (Place, _STREAM)),
            Code.CURRENT_STREAM: Function(lambda _: Handle(0), (Place,)),
        }

    def keep(self, thing: object) -> Handle:
        if len(self._table) >= limits.HANDLES:
            raise OutOfMemoryError(f"a session can hold {limits.HANDLES:,} handles at most")
        self._table[number := next(self._numbers)] = thing
        return Handle(number)

    def callee(self, number: int) -> Any:
        thing = self._look_up(number)
        if not isinstance(thing, Kernel) and not callable(thing):
            raise ArgumentError(f"the handle {number} is not a function")
        return thing

    def resolve(self, value: Any) -> Any:
        """The argument that a value from the client stands for."""
        if isinstance(value, Descriptor):
            return self.view(value)
        return self._look_up(value.number) if isinstance(value, Handle) else value

    def view(self, descriptor: Descriptor) -> View:
        memory = self._look_up(descriptor.memory)
        if not isinstance(memory, Memory | GpuMemory):
            raise ArgumentError(f"the handle {descriptor.memory} is not memory")
        return View(memory, descriptor)

    def _look_up(self, number: int) -> Any:
        if number not in self._table:
            raise ArgumentError(f"this session has no handle {number}")
        return self._table[number]

    def _find(self, name: str) -> Handle:
        return self.keep(self._functions[name]) if name in self._functions else Handle(0)

    def _release(self, handle: Handle) -> None:
        self._look_up(handle.number)
        del self._table[handle.number]

    def _allocate(self, place: Place, size: int, *_hints: object) -> Handle:
        return self.keep(self._devices.allocate(place, size))

    def _allocate_tensor(self, descriptor: Descriptor, scope: str | None) -> Handle:
        if scope not in (None, "", "global"):
            raise UnsupportedError(f"this server has no memory of the scope {scope!r}")
        return self._allocate(descriptor.place, descriptor.nbytes)

    def _copy(self, source: Descriptor, target: Descriptor, _stream: object) -> None:
        if (size := source.nbytes) != target.nbytes:
            raise ArgumentError("cannot copy between tensors of different sizes")
        old, new = self.view(source), self.view(target)
        new.memory.write(new.start_of(size), old.memory.read(old.start_of(size), size))

    def _load(self, name: str, threads: int | None = None) -> Library:
        library = Library(folder.confined(name), threads)
        self._devices.adopt(library.instance)
        return library

    def _run(self, kernel: Any = None, *inputs: Any) -> str:
        if not isinstance(kernel, Kernel):
            raise ArgumentTypeError("expected a function of a library, and then its inputs")
        outputs = kernel.run(self._devices, inputs)
        return json.dumps([(self.keep(memory).number, x.shape) for memory, x in outputs])


def _nothing(*_: object) -> None:
    pass


def _kind(kind: type) -> str:
    known = {Packet: "bytes", NoneType: "None", View: "a tensor", Descriptor: "a tensor"}
    return known.get(kind, f"of the type {kind.__name__}")


def _member(library: Library, name: str, _search_imports: int) -> Kernel | Function | None:
    """What a TVM runtime would find among the library's symbols."""
    if name == wire_names.DESCRIBE:
        return Function(library.describe)
    if name == wire_names.LOAD_PARAMS:
        return Function(library.load_params, (Packet,))
    return library.kernel(name)


def _machine() -> str:
    try:
        target = Target()
    except ImportError:  # Only Linux tells a processor's features without NumPy.
        target = Target(this_machine())
    about = {"triple": target.triple, "cpu": target.processor.name, "model": processor_model()}
    return json.dumps({"tensorsmith": __version__, **about})
