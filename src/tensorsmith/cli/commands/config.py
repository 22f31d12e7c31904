"""`tensorsmith config`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from tensorsmith import runtime
from tensorsmith.common.errors import ArgumentError


def command(
    cflags: Annotated[bool, typer.Option("--cflags", help="Flags that find the headers.")] = False,
    libs: Annotated[bool, typer.Option("--libs", help="Flags for the linker.")] = False,
    cmake_dir: Annotated[
        bool, typer.Option("--cmake-dir", help="The value of tensorsmith_DIR, for CMake.")
    ] = False,
) -> None:
    """Print what a C or C++ build needs."""
    if not (cflags or libs or cmake_dir):
        raise ArgumentError("nothing to print", hint="pass --cflags, --libs or --cmake-dir")
    folder = Path(runtime.__file__).resolve().parent
    words = [f"-I{folder / 'include'}"] if cflags else []
    if libs and sys.platform == "linux":
        # Both are part of libc since glibc 2.34.
        words += ["-ldl", "-pthread"]
    if cmake_dir:
        words.append(str(folder / "cmake"))
    print(*words)
