"""TVM's way to a library in two steps: save an object file, then link it.

Libraries for macOS and iOS are linked on any machine, without Xcode.
"""

from __future__ import annotations

import logging
import mmap
import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tensorsmith as ts
from tensorsmith.common.errors import LibraryError, UnsupportedError
from tensorsmith.common.files import StrPath, job, open_file, replacing
from tensorsmith.compiler.codegen.cache import scratch_folder
from tensorsmith.compiler.codegen.linkers import link_shared
from tensorsmith.compiler.codegen.toolchain import Toolchain, run_tool
from tensorsmith.runtime.checksums import seal
from tensorsmith.runtime.description import read_description

_PREFIX = "saved"

_SYSTEMS = {"macosx": "macos", "iphoneos": "ios"}

_log = logging.getLogger("tensorsmith")


def save_object(export: Callable[[Path], None], target: ts.Target, path: StrPath) -> None:
    """An exported object has its symbols under a prefix. This one has the plain names too, which
    are what loaders look for, so that any linker can make a library of it."""
    with scratch_folder() as folder:
        export(prefixed := folder / f"{_PREFIX}.o")
        with (
            prefixed.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            names = set(re.findall(rf"{_PREFIX}_(__tvm_ffi_\w+)\0".encode(), data))
        aliases = {name: name for name in sorted(map(bytes.decode, names))}
        aliases["tensorsmith_library"] = "library"
        options = [f"--defsym={plain}={_PREFIX}_{name}" for plain, name in aliases.items()]
        Toolchain(target, folder).run("ld.lld", "-r", *options, prefixed.name, "-o", "plain.o")
        _copy(folder / "plain.o", path, 0o666)


@job()
def create_shared(
    output: StrPath,
    objects: StrPath | Sequence[StrPath],
    options: Sequence[str] | None = None,
    cc: str | None = None,
) -> None:
    """One saved module needs no compiler on this machine. All else goes to `cc`, or to "c++"."""
    paths = [objects] if isinstance(objects, str | os.PathLike) else list(objects)
    for path in filter(os.path.isfile, paths):
        open_file(path).close()  # What a job has read, it cannot write over.
    target = _target_of(paths[0]) if len(paths) == 1 and not options and not cc else None
    with scratch_folder() as folder:
        if target:
            (folder / "module.o").symlink_to(os.path.abspath(paths[0]))
            name = os.path.basename(output)
            library = link_shared(Toolchain(target, folder), [folder / "module.o"], name)
            with library.open("r+b") as file:
                seal(file)
        else:
            library = folder / "library"
            command = [cc or "c++", "-shared", "-fPIC", "-o", library, *paths, *(options or ())]
            run_tool(command, shlex.join(map(str, command)))
        _copy(library, output, 0o777)


def _target_of(path: StrPath) -> ts.Target | None:
    """None for a file that is not ours."""
    with open_file(path) as file:
        try:
            return ts.Target(read_description(file, path)["target"]["triple"])
        except LibraryError:
            return None


def _copy(source: Path, path: StrPath, mode: int) -> None:
    with source.open("rb") as built, replacing(path, mode=mode) as file:
        shutil.copyfileobj(built, file)


def create_dylib(output: StrPath, objects: Any, arch: str, sdk: str = "macosx") -> None:
    """`export_library` recognises this function, and compiles for `apple_machine` instead."""
    raise UnsupportedError(
        "objects for Apple's systems are not linked on their own",
        hint="use module.export_library(path, fcompile=xcode.create_dylib, arch=..., sdk=...)",
    )


def apple_machine(arch: str, sdk: str = "macosx", min_os_version: str | None = None) -> ts.Target:
    if min_os_version is not None:
        raise UnsupportedError("min_os_version is fixed, at iOS 15 and macOS 11")
    if sdk not in _SYSTEMS:
        raise UnsupportedError(f"cannot compile for the SDK {sdk!r}", hint="use macosx or iphoneos")
    return ts.Target(f"{arch}-{_SYSTEMS[sdk]}")


def compile_metal(
    code: str, path_target: StrPath | None = None, sdk: str = "macosx"
) -> bytes | None:
    """The metallib of `code`. Without Xcode it is None, which leaves compiling to the device."""
    if shutil.which("xcrun") is None and path_target is None:
        _log.warning("warning: there is no xcrun, so the device will compile the Metal source")
        return None
    with TemporaryDirectory() as folder:
        source, air = Path(folder, "kernels.metal"), Path(folder, "kernels.air")
        library = Path(path_target or Path(folder, "kernels.metallib"))
        source.write_text(code, encoding="utf-8")
        metal: list[StrPath] = ["metal", "-O3", "-fno-fast-math", "-c", source, "-o", air]
        run_tool(["xcrun", "-sdk", sdk, *metal], "xcrun metal")
        run_tool(["xcrun", "-sdk", sdk, "metallib", air, "-o", library], "xcrun metallib")
        return library.read_bytes()
