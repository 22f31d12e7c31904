"""Compiles a plugin for CUDA, with the system's nvcc and the g++ that it drives."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from tensorsmith.common.errors import ToolchainError, UnsupportedError
from tensorsmith.common.target import this_machine
from tensorsmith.compiler.codegen.toolchain import Toolchain, run_tool

_FLAGS = """-O2 -w -DPLUGIN_ENABLE_CUDA -ccbin g++
-Xcompiler -fPIC,-fvisibility=hidden,-ffunction-sections,-fdata-sections"""
_ARCHIVES = ("libstdc++.a", "libgcc_eh.a", "libgcc.a", "libc_nonshared.a")
_LIBRARIES = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1")


def has_nvcc() -> bool:
    return shutil.which("nvcc") is not None


class Nvcc:
    def __init__(self, toolchain: Toolchain) -> None:
        target = toolchain.target
        if not has_nvcc():
            raise ToolchainError("a plugin's cuda_compute needs nvcc, which is not on the PATH")
        if target.triple != this_machine():
            raise UnsupportedError(f"nvcc cannot build a plugin for the host {target.triple}")
        self._folder = toolchain.folder
        numbers = [arch.removeprefix("sm_") for arch in (target.gpu.archs if target.gpu else ())]
        # The PTX serves devices that are newer than all of these.
        codes = [*((n, f"sm_{n}") for n in numbers), (numbers[0], f"compute_{numbers[0]}")]
        self._flags = [*_FLAGS.split(), *(f"-gencode=arch=compute_{n},code={c}" for n, c in codes)]
        versions = (self._run(tool, "--version") for tool in ("nvcc", "g++"))
        self.identity = " ".join([*versions, *self._flags])

    def compile(self, source: str, options: Sequence[str], result: str) -> None:
        language = () if source.endswith(".c") else ("-x", "cu", "-std=c++17")
        self._run("nvcc", *self._flags, *language, *options, "-c", source, "-o", result)

    def archives(self) -> list[Path]:
        """The CUDA and C++ runtimes."""
        folders = re.findall(r'"-L([^"]+)"', self._run("nvcc", "--dryrun", "none.o"))
        places = (Path(folder, "libcudart_static.a") for folder in folders)
        if (cudart := next(filter(Path.is_file, places), None)) is None:
            raise ToolchainError(f"libcudart_static.a is in none of nvcc's folders, {folders}")
        return [cudart, *map(self._find, _ARCHIVES)]

    def libraries(self) -> list[Path]:
        """This machine's own, since that is the glibc that g++'s runtime was built against."""
        files = [self._find(name) for name in _LIBRARIES]
        files += sorted(files[0].parent.glob("ld-linux*.so.*"))
        return [Path(shutil.copyfile(path, self._folder / path.name)) for path in files]

    def _find(self, name: str) -> Path:
        path = Path(self._run("g++", f"-print-file-name={name}").strip())
        if not path.is_absolute():
            raise ToolchainError(f"g++ has no {name}, which a plugin for CUDA is linked with")
        return path

    def _run(self, *command: str) -> str:
        return run_tool(command, command[0], self._folder)
