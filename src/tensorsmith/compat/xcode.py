"""`tvm.support.xcode`. Libraries for macOS and iOS are linked on any machine, without Xcode."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tensorsmith as ts
from tensorsmith.compat.linking import run_tool
from tensorsmith.errors import UnsupportedError
from tensorsmith.files import StrPath

_SYSTEMS = {"macosx": "macos", "iphoneos": "ios"}

_log = logging.getLogger("tensorsmith")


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
        run_tool(["xcrun", "-sdk", sdk, "metal", "-O3", "-fno-fast-math", "-c", source, "-o", air])
        run_tool(["xcrun", "-sdk", sdk, "metallib", air, "-o", library])
        return library.read_bytes()
