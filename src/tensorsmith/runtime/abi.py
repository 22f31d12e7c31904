"""The structures of include/tensorsmith.h, for ctypes.

The RPC server uses this where there is no NumPy, so only the functions that need it import it.
"""

from __future__ import annotations

import ctypes
import math
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import TYPE_CHECKING, Any

from tensorsmith.common import errors

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

ABI_VERSION = 1
CPU, CUDA, OPENCL, METAL = 1, 2, 4, 8
DEVICE_NAMES = {CPU: "cpu", CUDA: "cuda", OPENCL: "opencl", METAL: "metal"}
GPUS = (CUDA, OPENCL, METAL)
TAG_INT, TAG_BOOL, TAG_FLOAT, TAG_TENSOR, TAG_STRING, TAG_BYTES = 1, 2, 3, 7, 8, 9
READ_ONLY = 1
TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
)
# A library takes and gives these as uint8, one to a byte, which is how ml_dtypes stores them.
NARROW_DTYPES = (
    *("int2", "uint2", "int4", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
)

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


class Device(ctypes.Structure):
    _fields_ = (("type", c_int32), ("index", c_int32))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", Device),
        ("ndim", c_int32),
        ("dtype", DataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Bytes(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t))


class Payload(ctypes.Union):
    _fields_ = (("integer", c_int64), ("real", ctypes.c_double), ("pointer", c_void_p))


class Value(ctypes.Structure):
    _fields_ = (("tag", c_int32), ("flags", c_uint32), ("payload", Payload))


class ErrorRecord(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char * 56),
        ("cause", ctypes.c_uint64),
        ("message", ctypes.c_char * 1024),
    )


Allocate = CFUNCTYPE(c_void_p, c_void_p, c_int32, DataType, c_int32, POINTER(c_int64))


class Allocator(ctypes.Structure):
    _fields_ = (("allocate", Allocate), ("user", c_void_p))


HostFunction = CFUNCTYPE(
    c_int32, c_void_p, c_char_p, POINTER(Value), c_int32, POINTER(Value), POINTER(ErrorRecord)
)


class Options(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("threads", c_int32),
        ("host", HostFunction),
        ("host_user", c_void_p),
    )


_CALL = (c_int32, c_void_p, c_int32, POINTER(Value), c_int32)


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("version_major", c_int32),
        ("version_minor", c_int32),
        ("multiprocessors", c_int32),
        ("warp_size", c_int32),
        ("memory_bytes", c_int64),
        ("max_shared_bytes", c_int64),
        ("max_threads", c_int64),
        ("max_block", c_int64 * 3),
        ("max_grid", c_int64 * 3),
        ("name", ctypes.c_char * 256),
    )


class DeviceCode(ctypes.Structure):
    _fields_ = (
        ("format", c_char_p),
        ("architecture", c_int32),
        ("data", c_void_p),
        ("size", c_size_t),
    )


class CallOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("device", c_int32),
        ("stream", c_void_p),
        ("allocator", POINTER(Allocator)),
        ("allocates_on_device", ctypes.c_bool),
    )


class Devices(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("type", c_int32),
        ("count", CFUNCTYPE(c_int32)),
        ("info", CFUNCTYPE(c_int32, c_int32, POINTER(DeviceInfo))),
        ("allocate", CFUNCTYPE(c_int32, c_int32, c_size_t, POINTER(c_void_p))),
        ("release", CFUNCTYPE(None, c_int32, c_void_p)),
        ("copy", CFUNCTYPE(c_int32, POINTER(Tensor), POINTER(Tensor), c_void_p)),
        ("synchronize", CFUNCTYPE(c_int32, c_int32, c_void_p)),
        ("call", CFUNCTYPE(*_CALL, POINTER(CallOptions))),
        ("code", CFUNCTYPE(POINTER(DeviceCode), c_int32)),
        ("load_code", CFUNCTYPE(c_int32, c_void_p, POINTER(DeviceCode))),
    )


class Library(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_uint32),
        ("size", c_uint32),
        ("describe", CFUNCTYPE(c_char_p)),
        ("last_error", CFUNCTYPE(POINTER(ErrorRecord))),
        ("function_name", CFUNCTYPE(c_char_p, c_int32)),
        ("parameter", CFUNCTYPE(c_void_p, c_int32, c_int32)),
        ("find", CFUNCTYPE(c_int32, c_char_p)),
        ("create", CFUNCTYPE(c_int32, POINTER(Options), POINTER(c_void_p))),
        ("destroy", CFUNCTYPE(None, c_void_p)),
        ("threads", CFUNCTYPE(c_int32, c_void_p)),
        ("call", CFUNCTYPE(*_CALL, POINTER(Allocator))),
        ("output_shapes", CFUNCTYPE(*_CALL, POINTER(c_int64))),
        ("time", CFUNCTYPE(*_CALL, c_int64, POINTER(ctypes.c_double))),
        ("load_params", CFUNCTYPE(c_int32, c_void_p, c_char_p, c_size_t)),
        (
            "create_executor",
            CFUNCTYPE(c_int32, c_void_p, c_char_p, c_size_t, Device, POINTER(c_void_p)),
        ),
        ("destroy_executor", CFUNCTYPE(None, c_void_p)),
        ("executor_method", CFUNCTYPE(c_char_p, c_int32)),
        ("executor_parameter", CFUNCTYPE(c_void_p, c_void_p, c_int32)),
        (
            "executor_call",
            CFUNCTYPE(c_int32, c_void_p, c_char_p, POINTER(Value), c_int32, POINTER(Value)),
        ),
        ("extension", CFUNCTYPE(c_void_p, c_char_p)),
        ("devices", POINTER(Devices)),  # Older libraries end before this.
    )


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if name != "bfloat16" and name not in NARROW_DTYPES:
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, str(name)))
    return dtype


@cache
def data_type(dtype: np.dtype[Any]) -> DataType | None:
    code = TYPE_CODES.get(dtype.name.rstrip("0123456789"))
    if code is None or dtype.name in NARROW_DTYPES:
        return None
    return DataType(code, dtype.itemsize * 8 % 256, 1)


def dtype_name(dtype: DataType) -> str:
    kind = next((kind for kind, code in TYPE_CODES.items() if code == dtype.code), "unknown")
    return kind if kind == "bool" else f"{kind}{dtype.bits}"


def describe_array(array: NDArray[Any]) -> Tensor:
    """A tensor that points into `array`, whose strides are of whole elements."""
    sizes = c_int64 * array.ndim
    strides = sizes(*(stride // array.itemsize for stride in array.strides))
    dtype, shape = data_type(array.dtype), sizes(*array.shape)
    return Tensor(array.ctypes.data, Device(CPU), array.ndim, dtype, shape, strides)


def read_value(value: Value) -> Any:
    """A value that a library made. A tensor becomes an array that borrows the library's memory."""
    payload = value.payload
    if value.tag == TAG_TENSOR:
        array = _borrow(Tensor.from_address(payload.pointer))
        array.flags.writeable = not value.flags & READ_ONLY
        return array
    if value.tag == TAG_STRING:
        return ctypes.string_at(payload.pointer).decode(errors="replace")
    numbers = {TAG_INT: payload.integer, TAG_BOOL: bool(payload.integer), TAG_FLOAT: payload.real}
    return numbers.get(value.tag)


def _borrow(dense: Tensor) -> NDArray[Any]:
    import numpy as np

    shape, dtype = dense.shape[: dense.ndim], numpy_dtype(dtype_name(dense.dtype))
    length = math.prod(shape) * dtype.itemsize
    if not length:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * length).from_address(dense.data + dense.byte_offset)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
