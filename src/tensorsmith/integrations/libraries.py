"""What the frameworks need of a library beyond calling it: its bytes, and its errors as theirs."""

from __future__ import annotations

import mmap
import os
from functools import cache, cached_property
from typing import Any

from tensorsmith.common.errors import ArgumentTypeError, Error
from tensorsmith.common.files import StrPath
from tensorsmith.compiler.codegen.cache import content_key, scratch_folder
from tensorsmith.runtime.function import Function
from tensorsmith.runtime.module import Module, load_module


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


def is_pure(function: Function) -> bool:
    """Whether a framework may merge, fold and drop its calls."""
    return bool(function._image.description["functions"][function._number].get("pure"))


def load_contents(data: bytes) -> Module:
    with scratch_folder() as folder:
        (folder / "library").write_bytes(data)
        return load_module(folder / "library")


def with_threads(module: Module, threads: int) -> Module:
    """The same library, without what the compiler keeps beside it."""
    return Module(os.fdopen(os.dup(module._image.file.fileno()), "rb"), "the library", threads)


def also(error: Error, theirs: type[Exception], *before: Any) -> Error:
    """`error` as an exception of type `theirs` too, which takes `before` and then the message."""
    if isinstance(error, theirs):
        return error
    result: Error = _both(type(error), theirs, before)(str(error))  # type: ignore[arg-type]
    vars(result).update(vars(error))
    return result


@cache
def _both(ours: Any, theirs: Any, before: tuple[Any, ...]) -> type:
    def initialise(error: Error, *arguments: Any) -> None:
        """Keras makes an error anew to add to its message, with or without the other arguments."""
        theirs.__init__(error, *(arguments if arguments[1:] else before + arguments))

    members = {
        "__init__": initialise,
        "__str__": theirs.__str__,
        "__module__": ours.__module__,
        # No module holds this class, so a pickle gets ours.
        "__reduce__": lambda error: (ours, (str(error),)),
        "ag_pass_through": True,  # AutoGraph would turn it into an error of its own.
        "cause": cached_property(str),
        "hint": None,
        "origin": None,
    }
    return type(ours.__name__, (ours, theirs), members)
