"""Errors on the wire, where they are only text, and the refusal of TVM's older encoding."""

from __future__ import annotations

import struct

from tensorsmith.common import errors
from tensorsmith.rpc.packets import I32, U64, Code, blob, frame, sequence

# TVM's clients know an expired session by this name.
_EXPIRED = "RPCSessionTimeoutError"
_KINDS: dict[str, type[errors.Error]] = {
    _EXPIRED: errors.RemoteTimeoutError,
    **{
        kind.__name__: kind
        for kind in (
            *(errors.ArgumentError, errors.ArgumentTypeError, errors.BoundsError),
            *(errors.DivisionError, errors.ExecutionError, errors.FileError, errors.LibraryError),
            *(errors.MissingFileError, errors.OutOfMemoryError, errors.RemoteError),
            *(errors.ShapeError, errors.UnknownNameError, errors.UnsupportedError),
        )
    },
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_LONGEST_MESSAGE = 8192

_OLDER_STRING = 11
OLDER = "speaks the encoding of TVM 0.20 or earlier; it needs TVM 0.22 or later, or tensorsmith"


def exception(error: errors.Error) -> bytes:
    """The packet that reports `error`. A `RemoteError` says that the session is over."""
    name = next((_NAMES[kind] for kind in type(error).__mro__ if kind in _NAMES), "ExecutionError")
    return frame(Code.EXCEPTION, sequence([f"{name}: {error}"[:_LONGEST_MESSAGE]]))


def from_message(message: str) -> errors.Error:
    """The error that a server reported. Those of TVM's own servers name no kind."""
    name, _, cause = message.partition(": ")
    return _KINDS[name](cause) if name in _KINDS else errors.ExecutionError(message.strip())


def is_older(request: bytes) -> bool:
    """Whether a session's first request puts all its tags before its values, as TVM once did.

    The version in the handshake never changed, so only the shape of a request tells. A client
    begins by finding a function, whose name had another tag, or by asking about a device.
    """
    if len(request) < 28:
        return False
    length, code, count, tag = struct.unpack_from("<Qiii", request)
    if code == Code.FIND:
        name_bytes = U64.unpack_from(request, 20)[0]
        return bool((count, tag, name_bytes) == (1, _OLDER_STRING, length - 20))
    second = I32.unpack_from(request, 20)[0]
    if code == Code.ATTRIBUTE:
        return bool((count, second) == (2, 0))  # Today the device's type stands there.
    if code == Code.ALLOCATE:
        return bool(count == 2 and second != 0)  # Today the null address of the memory does.
    return False


def refusal_of_older() -> bytes:
    message = f"this client {OLDER}".encode()
    return frame(Code.EXCEPTION, I32.pack(1) + I32.pack(_OLDER_STRING) + blob(message))
