"""A library that a server has loaded."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentError, LibraryError, UnsupportedError
from tensorsmith.common.files import StrPath, replacing
from tensorsmith.rpc import wire_names
from tensorsmith.rpc.client.connection import Connection
from tensorsmith.rpc.client.remote_function import Held, RemoteFunction
from tensorsmith.rpc.client.remote_tensor import SessionDevice
from tensorsmith.rpc.packets import Stream, Tag
from tensorsmith.runtime import abi
from tensorsmith.runtime.description import Signature, signatures
from tensorsmith.runtime.device import Device
from tensorsmith.runtime.loader import require_threads
from tensorsmith.runtime.module import Module
from tensorsmith.runtime.params import Params, contents


class RemoteModule(Module):
    """It is used as a local module is. Arrays are copied there and back for each call."""

    def __init__(self, connection: Connection, name: str, threads: int | None) -> None:
        require_threads(threads)
        if threads is None:
            handle = connection.call(wire_names.LOAD, name)
        elif connection.find(wire_names.LOAD_WITH_THREADS):
            handle = connection.call(wire_names.LOAD_WITH_THREADS, name, threads)
        else:
            raise _only_ours(connection)
        self._connection = connection
        self._name = name
        self._held = held = Held(connection, handle, Tag.MODULE)
        if (describe := held.member(wire_names.DESCRIBE)) is None:
            hint = "make one with `tensorsmith compile`"
            raise LibraryError(f"{name} is not a tensorsmith library", hint=hint)
        text = connection.expect(describe(), str)
        self._adopt([RemoteFunction(held, signature) for signature in _signatures(text, name)])

    def __repr__(self) -> str:
        return f"<tensorsmith.Module with {', '.join(self.functions)}, on {self._connection.peer}>"

    def __getitem__(self, name: str) -> RemoteFunction:
        return self._connection.expect(self.functions[name], RemoteFunction)

    @property
    def threads(self) -> int:
        if not (count := self.known_threads):
            raise _only_ours(self._connection)
        return count

    @property
    def known_threads(self) -> int:
        """`threads`, or 0 on a server that does not tell."""
        if not self._connection.find(wire_names.THREADS):
            return 0
        return self._connection.ask(int, wire_names.THREADS, self._held.handle)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        results = self._entry._call(self._entry._by_name(inputs))
        return dict(zip(self._output_names, results, strict=True))

    def _timing_device(self, device: Device | None) -> Device:
        """The loop and the clock are on the server, so the network adds nothing."""
        device = device or SessionDevice(abi.CPU, connection=self._connection)
        if not isinstance(device, SessionDevice) or device.connection is not self._connection:
            raise ArgumentError(f"{device!r} is not a device of this module's session")
        return device

    def load_params(self, params: Params) -> None:
        load = self._connection.expect(self._held.member(wire_names.LOAD_PARAMS), Held)
        load(Stream.of(contents(params)))

    def export_library(self, path: StrPath) -> None:
        """Fetch the file that the module was loaded from."""
        data = self._connection.ask(bytes, wire_names.DOWNLOAD, self._name)
        with replacing(path, mode=0o777) as file:
            file.write(data)

    @property
    def _image(self) -> NoReturn:  # type: ignore[override]
        raise UnsupportedError(f"this needs a local module, not one on {self._connection.peer}")


def _signatures(description: str, name: str) -> list[Signature]:
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        found = list(signatures(json.loads(description)).values())
        parameters = [parameter for signature in found for parameter in signature.parameters]
        sizes = [size for parameter in parameters for size in parameter.shape or ()]
        are_sizes = all(isinstance(x, str) or (isinstance(x, int) and x >= 0) for x in sizes)
        if found and are_sizes and all(parameter.dtype in abi.DTYPES for parameter in parameters):
            return found
    raise LibraryError(f"{name} is damaged: its description cannot be read")


def _only_ours(connection: Connection) -> UnsupportedError:
    cause = f"{connection.peer} is one of TVM's, which neither sets nor tells a library's threads"
    return UnsupportedError(cause, hint="set TENSORSMITH_THREADS where it runs")
