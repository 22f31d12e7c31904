"""A session with one device."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import cached_property

from tensorsmith.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    RemoteError,
    UnsupportedError,
)
from tensorsmith.common.files import StrPath, open_file
from tensorsmith.common.target import Target
from tensorsmith.rpc import limits, wire_names
from tensorsmith.rpc.addresses import Endpoint
from tensorsmith.rpc.channel import MalformedError, check_seconds, dial
from tensorsmith.rpc.client.connection import Connection
from tensorsmith.rpc.client.remote_module import RemoteModule
from tensorsmith.rpc.client.remote_tensor import SessionDevice
from tensorsmith.rpc.greetings import Greeting, greet
from tensorsmith.rpc.listening import MAY_BE_REFUSED
from tensorsmith.rpc.packets import Stream
from tensorsmith.runtime import abi


class Session:
    """A process and a folder on a device.

    They last until `close`, the end of a `with` block, or the last reference to the session and
    to its modules and tensors.
    """

    def __init__(self, connection: Connection, options: Mapping[str, str] | None = None) -> None:
        self._connection = connection
        self._options = options or {}

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorsmith.rpc.Session with {self._connection.peer}>"

    def close(self) -> None:
        self._connection.close()

    @property
    def timeout(self) -> float:
        """The seconds to wait for an answer. One that takes longer ends the session."""
        return self._connection.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._connection.timeout = check_seconds(seconds, "timeout")

    @property
    def target(self) -> Target:
        """What to compile for: the device's system and processor, and any GPU in its address."""
        about, options = self._machine, self._options
        if "target" in options:
            host = Target(options["target"], cpu=options.get("cpu"))
        elif "triple" in about:
            host = Target(about["triple"], cpu=options.get("cpu", about.get("cpu")))
        else:
            cause = f"{self._connection.peer} is one of TVM's, which does not tell its processor"
            hint = "end the address with ?target=TRIPLE, such as ?target=aarch64-linux-android"
            raise UnsupportedError(cause, hint=hint)
        return Target(options["gpu"], host=host) if "gpu" in options else host

    def upload(self, data: StrPath | bytes | bytearray, target: str | None = None) -> None:
        """Put a file, or these contents, in the session's folder under the name `target`."""
        if isinstance(data, bytes | bytearray | memoryview):
            if target is None:
                raise ArgumentError("contents need a name", hint="pass `target`")
            self._upload(_name(target), Stream.of(memoryview(data).cast("B")))
        elif isinstance(data, str | os.PathLike):
            with open_file(data) as file:
                name = os.path.basename(data) if target is None else _name(target)
                self._upload(name, Stream.from_file(file))
        else:
            raise ArgumentTypeError(f"expected a path or bytes, got {type(data).__name__}")

    def download(self, name: str) -> bytes:
        """The contents of a file in the session's folder."""
        return self._connection.ask(bytes, wire_names.DOWNLOAD, _name(name))

    def remove(self, name: str) -> None:
        self._connection.call(wire_names.REMOVE, _name(name))

    def load_module(self, name: str, *, threads: int | None = None) -> RemoteModule:
        """Load a library that was uploaded. By default it uses all the device's cores."""
        return RemoteModule(self._connection, _name(name), threads)

    def cpu(self, device_id: int = 0) -> SessionDevice:
        return self._device(abi.CPU, device_id)

    def cuda(self, device_id: int = 0) -> SessionDevice:
        return self._device(abi.CUDA, device_id)

    def opencl(self, device_id: int = 0) -> SessionDevice:
        return self._device(abi.OPENCL, device_id)

    def metal(self, device_id: int = 0) -> SessionDevice:
        return self._device(abi.METAL, device_id)

    def _device(self, device_type: int, device_id: int) -> SessionDevice:
        if type(device_id) is not int or not 0 <= device_id < 2**31:
            raise ArgumentError(f"a device's number is 0 or more, got {device_id!r}")
        return SessionDevice(device_type, device_id, connection=self._connection)

    def _upload(self, name: str, contents: Stream) -> None:
        if contents.size > (most := limits.PACKET_BYTES - limits.INLINE_BYTES):
            raise ArgumentError(f"{name} has {contents.size:,} bytes, {most:,} at most")
        self._connection.call(wire_names.UPLOAD, name, contents)

    @cached_property
    def _machine(self) -> Mapping[str, str]:
        """What our server says of its machine. TVM's say nothing."""
        connection = self._connection
        if not connection.find(wire_names.MACHINE):
            return {}
        text = connection.ask(str, wire_names.MACHINE)
        try:
            return {key: str(value) for key, value in json.loads(text).items()}
        except (ValueError, AttributeError, RecursionError):
            raise MalformedError(f"{connection.peer} cannot describe its machine") from None


def dial_server(place: Endpoint, greeting: Greeting, patience: float, timeout: float) -> Connection:
    """`patience` is for the greeting, which waits for a proxy's device or a busy TVM server."""
    channel = dial(place, "server")
    try:
        greet(channel, greeting, patience)
    except BaseException as error:
        if type(error) is RemoteError and not channel.pending:
            error.hint = MAY_BE_REFUSED
        channel.close()
        raise
    return Connection(channel, timeout)


def _name(name: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise ArgumentTypeError(f"a file's name is a string, got {type(name).__name__}")
    return os.fsdecode(name)
