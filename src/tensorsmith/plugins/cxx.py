"""Compiles a plugin for the CPU, with the clang and the C++ library of the `ziglang` package."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from tensorsmith.common.errors import ToolchainError, UnsupportedError
from tensorsmith.compiler.codegen.toolchain import Toolchain
from tensorsmith.plugins.sealing import merge

# Static objects are made when a library is loaded, before it has checked the processor. So there
# is no -march here.
_FLAGS = """-O2 -g0 -fPIC -UNDEBUG -fvisibility=hidden -ffunction-sections -fdata-sections
-fno-addrsig -fno-stack-protector -Wno-everything -Werror=return-type -ferror-limit=5"""
_SYSTEMS = {"linux-gnu": "linux-gnu.2.28", "linux-musl": "linux-musl"}
_RUNTIME_FILE = re.compile(r"(?:^| )(\S.*?[/\\]lib[\w+]+\.(?:a|so[.\d]*))(?= |$)")


class Clang:
    def __init__(self, toolchain: Toolchain) -> None:
        architecture, _, system = toolchain.target.triple.partition("-")
        if system not in _SYSTEMS:
            raise UnsupportedError(
                f"a C++ plugin cannot be linked for {toolchain.target.triple}, only for Linux",
                hint="a plugin that is a tensor expression serves every target",
            )
        self._toolchain = toolchain
        self._target = ("-target", f"{architecture}-{_SYSTEMS[system]}")
        self.identity = f"clang {_FLAGS}"

    def compile(self, source: str, options: Sequence[str], result: str) -> None:
        language = ("cc",) if source.endswith(".c") else ("c++", "-std=c++17")
        arguments = (*self._target, *_FLAGS.split(), *options, "-c", source, "-o", result)
        self._toolchain.run(*language, *arguments)

    def archives(self) -> list[Path]:
        """The C++ runtime, and the helpers that compiled code calls."""
        archives = [path for path in self._runtime() if path.suffix == ".a"]
        helpers = self._toolchain.folder / "helpers.o"
        # Beside those, zig's archive has slow versions of libc's own functions.
        builtins = [path for path in archives if path.name == "libcompiler_rt.a"]
        merge(self._toolchain, ["--whole-archive", *builtins], helpers, _is_helper)
        return [*(path for path in archives if path not in builtins), helpers]

    def libraries(self) -> list[Path]:
        """Stubs of an old C library. Where `Nvcc` has put a newer one, that serves both."""
        stubs = {self._toolchain.folder / p.name: p for p in self._runtime() if p.suffix != ".a"}
        for copy, stub in stubs.items():
            if not copy.exists():
                shutil.copyfile(stub, copy)
        return list(stubs)

    def _runtime(self) -> list[Path]:
        """What zig would link a C++ library with. The first time, it takes a minute to build it."""
        folder = self._toolchain.folder
        log = folder / "runtime.log"
        if not log.exists():
            (folder / "empty.cc").write_text("")
            options = ("-O2", "-s", "-shared", "-v", "empty.cc", "-o", "empty.so")
            log.write_text(self._toolchain.run("c++", *self._target, *options))
        files = _RUNTIME_FILE.findall(log.read_text().rpartition(" -L/ ")[2].strip())
        if not any(name.endswith("libc++.a") for name in files):
            raise ToolchainError("zig does not say where its C++ library is")
        return [folder / name for name in files]


def _is_helper(symbol: str) -> bool:
    return symbol.startswith("__") and not symbol.endswith("_chk")
