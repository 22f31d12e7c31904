"""The quick route into a library: a built-in function whose body is c/python.c."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from ctypes import c_void_p, py_object
from functools import cache
from typing import Any

import numpy as np

from tensorsmith.runtime import abi
from tensorsmith.runtime.autograd import note_write
from tensorsmith.runtime.dlpack import describer_of
from tensorsmith.runtime.loader import Instance
from tensorsmith.runtime.outputs import new_output

# In the order of the structure `Python`.
_FUNCTIONS = """PyObject_GetBuffer PyBuffer_Release PyObject_Type PyObject_CallFunctionObjArgs
PyEval_SaveThread PyEval_RestoreThread PyErr_Clear Py_IncRef Py_DecRef PyFloat_AsDouble
PyLong_AsLongLongAndOverflow PyLong_FromLongLong PyTuple_New PyTuple_SetItem PyTuple_GetItem
PyBytes_AsString"""
_OBJECTS = (None, NotImplemented, int, float, np.ndarray, new_output)

_BINDING = struct.Struct("PPi0P")
_METHOD = struct.Struct("PPiP")
_FASTCALL = 0x80
_NAME = ctypes.create_string_buffer(b"call")


class _Extension(ctypes.Structure):
    _fields_ = (("python", c_void_p), ("python_bytes", ctypes.c_size_t), ("call", c_void_p))


@cache
def _python() -> ctypes.Array[c_void_p]:
    functions = [ctypes.cast(ctypes.pythonapi[name], c_void_p) for name in _FUNCTIONS.split()]
    pointers = functions + [c_void_p(id(item)) for item in _OBJECTS]
    return (c_void_p * len(pointers))(*pointers)


def builtin(instance: Instance, function: int, output_dtypes: Sequence[str]) -> Callable[..., Any]:
    """A callable that gives the outputs it allocated, None for a failure, or NotImplemented."""
    address = instance.library.extension(b"cpython.1")
    if not address or sys.implementation.name != "cpython":
        return lambda *_: NotImplemented
    extension = _Extension.from_address(address)
    ctypes.memmove(extension.python, _python(), extension.python_bytes)
    dtypes = tuple(map(abi.numpy_dtype, output_dtypes))
    # The method's definition must outlive the built-in, so it lies in what that is bound to.
    bound = _BINDING.pack(instance.handle.value, id(dtypes), function)
    bound += _METHOD.pack(ctypes.addressof(_NAME), extension.call, _FASTCALL, 0)
    method = (ctypes.cast(ctypes.c_char_p(bound), c_void_p).value or 0) + _BINDING.size
    new = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, py_object)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    # The last argument becomes `__module__`, which keeps alive all that the binding points to.
    result: Callable[..., Any] = new(method, bound, (instance, dtypes))
    return result


def introduce_torch(instance: Instance) -> None:
    """Have the library's built-ins take the tensors of PyTorch, which has been imported."""
    torch, address = sys.modules["torch"], instance.library.extension(b"torch.2")
    if address and sys.implementation.name == "cpython" and (read := describer_of(torch.Tensor)):
        objects = (torch.Tensor.is_neg, False, note_write, torch.Tensor, torch.nn.Parameter)
        (c_void_p * (1 + len(objects))).from_address(address)[:] = [read, *map(id, objects)]
