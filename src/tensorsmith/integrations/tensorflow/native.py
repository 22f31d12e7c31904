"""Builds the native operator and registers it with TensorFlow. One build serves every library."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.common.files import StrPath, replacing
from tensorsmith.common.target import Target
from tensorsmith.compiler.codegen.cache import scratch_folder
from tensorsmith.compiler.codegen.linkers import link_shared
from tensorsmith.compiler.codegen.toolchain import Toolchain
from tensorsmith.runtime import abi, registry

_SOURCES = ("c_api.h", "stream.h", "loaded.c", "operator.c")
_PRELUDE = "#define _GNU_SOURCE\n#define TS_NO_LOADER\n"
_FROM_LIBC = """__errno_location bcmp calloc close dlclose dlerror dlopen dlsym free malloc memcmp
memcpy memfd_create memset pthread_mutex_lock pthread_mutex_unlock snprintf strcmp strdup strerror
strstr vsnprintf write"""


@contextmanager
def _built() -> Iterator[Path]:
    target = Target()
    if not target.triple.endswith("linux-gnu"):
        raise UnsupportedError(f"the TensorFlow operator needs Linux, and this is {target.triple}")
    parts = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _SOURCES]
    source, declared = "\n".join([_PRELUDE, *parts]), re.findall(r" (TF_\w+)\(", parts[0])
    imports = {"libc.so.6": _FROM_LIBC, "libtensorflow_framework.so.2": " ".join(declared)}
    with scratch_folder() as folder:
        toolchain = Toolchain(target, folder)
        toolchain.system = replace(toolchain.system, imports=imports)

        def make(result: Path) -> None:
            link_shared(toolchain, [toolchain.baseline_object(source)]).rename(result)

        yield toolchain.cached(".so", [source], make)


def export_operator(path: StrPath) -> None:
    """Write the operator to `path`, for `tf.load_op_library` where tensorsmith is not installed."""
    with _built() as library, replacing(path, mode=0o777) as file:
        file.write(library.read_bytes())


def _serve(*arguments: Any) -> int:
    """Only text passes through TensorFlow, so an exception becomes its message."""
    if not registry.HOST.function(*arguments):
        return 0
    error = arguments[-1].contents
    message = str(registry.claim_exception(error.cause)).encode(errors="replace")
    error.message = message[: abi.ErrorRecord.message.size - 1]
    return -1


def _register() -> Any:
    with _built() as library:
        operators = tf.load_op_library(str(library))
        host = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "tensorsmith_host")
    host.value = ctypes.cast(_HOST, ctypes.c_void_p).value
    return operators


_HOST = abi.HostFunction(_serve)
OPERATORS = _register()
