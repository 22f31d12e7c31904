"""The structures of include/tensorsmith.h, for ctypes."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_uint32, c_void_p

from tensorsmith import errors

ABI_VERSION = 1
CPU = 1
TAG_INT, TAG_BOOL, TAG_FLOAT, TAG_TENSOR = 1, 2, 3, 7
TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}

ERROR_TYPES: dict[str, type[errors.Error]] = {
    "IndexError": errors.BoundsError,
    "KeyError": errors.UnknownNameError,
    "MemoryError": errors.OutOfMemoryError,
    "OSError": errors.LibraryError,
    "ShapeError": errors.ShapeError,
    "TypeError": errors.ArgumentTypeError,
    "ValueError": errors.ArgumentError,
    "ZeroDivisionError": errors.DivisionError,
}


class DataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_index", c_int32),
        ("ndim", c_int32),
        ("dtype", DataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Payload(ctypes.Union):
    _fields_ = (("integer", c_int64), ("real", ctypes.c_double), ("pointer", c_void_p))


class Value(ctypes.Structure):
    _fields_ = (("tag", c_int32), ("reserved", c_uint32), ("payload", Payload))


class ErrorRecord(ctypes.Structure):
    _fields_ = (("kind", c_char_p), ("message", ctypes.c_char * 1024))


Allocate = CFUNCTYPE(c_void_p, c_void_p, c_int32, DataType, c_int32, POINTER(c_int64))


class Allocator(ctypes.Structure):
    _fields_ = (("allocate", Allocate), ("user", c_void_p))


class Options(ctypes.Structure):
    _fields_ = (("size", c_uint32), ("threads", c_int32))


_CALL = (c_int32, c_void_p, c_int32, POINTER(Value), c_int32)


class Library(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_uint32),
        ("size", c_uint32),
        ("describe", CFUNCTYPE(c_char_p)),
        ("last_error", CFUNCTYPE(POINTER(ErrorRecord))),
        ("create", CFUNCTYPE(c_int32, POINTER(Options), POINTER(c_void_p))),
        ("destroy", CFUNCTYPE(None, c_void_p)),
        ("threads", CFUNCTYPE(c_int32, c_void_p)),
        ("find", CFUNCTYPE(c_int32, c_char_p)),
        ("call", CFUNCTYPE(*_CALL, POINTER(Allocator))),
        ("output_shapes", CFUNCTYPE(*_CALL, POINTER(c_int64))),
    )

    def error(self) -> errors.Error:
        """This thread's most recent failure, as an exception."""
        record = self.last_error().contents
        kind = ERROR_TYPES.get(record.kind.decode(), errors.ExecutionError)
        return kind(record.message.decode(errors="replace"))
