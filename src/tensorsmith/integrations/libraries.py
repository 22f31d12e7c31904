"""What the frameworks need of a library beyond calling it: its bytes, and its errors as theirs."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from tensorsmith.codegen.cache import content_key, scratch_folder
from tensorsmith.errors import ArgumentTypeError, Error, accessing
from tensorsmith.files import StrPath
from tensorsmith.runtime.module import Function, Module, load_module


def as_module(library: StrPath | Module) -> Module:
    if isinstance(library, Module):
        return library
    if not isinstance(library, str | os.PathLike):
        kind = type(library).__name__
        raise ArgumentTypeError(f"expected the path of a library or a ts.Module, got {kind}")
    return load_module(library)


def contents(owner: Module | Function) -> memoryview:
    """The bytes of the file that was loaded, whatever has become of its path."""
    return memoryview(mmap.mmap(owner._image.file.fileno(), 0, access=mmap.ACCESS_READ))


def digest(owner: Module | Function) -> str:
    return content_key(contents(owner))


def load_contents(data: bytes | memoryview, threads: int | None = None) -> Module:
    with accessing("the build folder", "write to"), scratch_folder() as folder:
        (folder / "library").write_bytes(data)
        return load_module(folder / "library", threads=threads)


def with_threads(module: Module, threads: int) -> Module:
    """The same library, without what the compiler keeps beside it."""
    return Module(os.fdopen(os.dup(module._image.file.fileno()), "rb"), "the library", threads)


def also(error: Error, theirs: type[Exception], *arguments: Any) -> Error:
    """`error` as an exception that a handler of `theirs` catches too. `arguments` set that up."""
    if isinstance(error, theirs):
        return error
    kind = _both(type(error), theirs)
    result = kind.__new__(kind)
    result.args = error.args
    if arguments:
        theirs.__init__(result, *arguments)
    vars(result).update(vars(error))
    return result


@cache
def _both(ours: Any, theirs: Any) -> type[Error]:
    """No module holds such a class, so its instances are pickled as plain ones of ours."""

    def reduce(error: Error) -> tuple[Callable[..., Error], tuple[str], dict[str, Any]]:
        return ours, (error.cause,), {"hint": error.hint, "origin": error.origin}

    members = {"__module__": ours.__module__, "__reduce__": reduce}
    return type(ours.__name__, (ours, theirs), members)
