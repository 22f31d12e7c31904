"""DLPack: tensors that other frameworks share with us, and ours with them."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.errors import ArgumentTypeError
from tensorsmith.runtime import abi

_VERSION = (1, 0)
_READ_ONLY = 1


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", abi.Tensor),
    )


class _Exchange(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("older", ctypes.c_void_p),
        ("for_managed_tensors", ctypes.c_void_p * 3),
        ("describe", ctypes.c_void_p),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def describer_of(kind: type) -> int | None:
    """The address of the C function that describes a tensor of type `kind`, if it offers one."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    table = _Exchange.from_address(_pointer(capsule, b"dlpack_exchange_api"))
    return table.describe if table.version[0] == _VERSION[0] else None


class Capsule:
    """A look into a DLPack capsule. It stays unconsumed, so dropping it releases the tensor."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule
        name = _name(capsule)
        address = _pointer(capsule, name)
        self.is_read_only = False
        if name == b"dltensor_versioned":
            managed = _Versioned.from_address(address)
            self.tensor: abi.Tensor = managed.tensor
            self.is_read_only = bool(managed.flags & _READ_ONLY)
        else:
            self.tensor = abi.Tensor.from_address(address)

    @classmethod
    def of(cls, item: Any, label: str) -> Capsule:
        if not hasattr(item, "__dlpack__"):
            raise ArgumentTypeError(f"{label} must be an array, got {type(item).__name__}")
        if getattr(item, "requires_grad", False):
            item = item.detach()
        try:
            # torch negates some views lazily, and leaves that out of their capsules.
            if hasattr(item, "is_neg") and item.is_neg():
                raise BufferError("it is a negated view; call resolve_neg() on it")
            try:
                return cls(item.__dlpack__(max_version=_VERSION))
            except TypeError:
                return cls(item.__dlpack__())
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentTypeError(f"{label} cannot be shared through DLPack: {error}") from None

    def __dlpack__(self, **_options: Any) -> Any:
        return self._capsule


# NumPy has no bfloat16 of its own, so such tensors pass through it as uint16.


def import_array(item: Any) -> NDArray[Any]:
    """The memory of `item`, as an array."""
    capsule = Capsule.of(item, "the tensor")
    name = abi.dtype_name(capsule.tensor.dtype)
    if name == "bfloat16":
        capsule.tensor.dtype.code = abi.TYPE_CODES["uint"]
    try:
        return np.from_dlpack(capsule).view(abi.numpy_dtype(name))
    except (BufferError, RuntimeError) as error:
        raise ArgumentTypeError(f"the tensor cannot be shared through DLPack: {error}") from None


def export_array(array: NDArray[Any], **options: Any) -> Any:
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    Capsule(capsule).tensor.dtype.code = abi.TYPE_CODES["bfloat"]
    return capsule
