"""Runs clang and lld from the `ziglang` package."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from functools import cache
from importlib import metadata, util
from pathlib import Path

from tensorsmith.codegen.cache import Cache, content_key
from tensorsmith.errors import ToolchainError
from tensorsmith.target import Target

RUNTIME = Path(__file__).parents[1] / "runtime"
_INCLUDES = (RUNTIME / "c", RUNTIME / "include")
_OLDEST_GLIBC = "2.28"

_COMMON_FLAGS = (
    "-std=c11",
    "-g0",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-stack-protector",
    "-fno-sanitize=all",
    "-ffunction-sections",
    "-fdata-sections",
)
# Schedules say what to unroll. Contraction to FMA is the only liberty taken with floats.
_KERNEL_FLAGS = (
    "-O2",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-unroll-loops",
    "-fomit-frame-pointer",
    "-Wno-psabi",
)


@cache
def zig() -> Path:
    spec = util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise ToolchainError("the C compiler is missing", hint="run `pip install ziglang`")
    return Path(spec.origin).with_name("zig.exe" if os.name == "nt" else "zig")


@cache
def toolchain_key() -> str:
    """Changes whenever the same source would give a different object."""
    headers = sorted(header for folder in _INCLUDES for header in folder.glob("*.h"))
    zig()
    return content_key(metadata.version("ziglang"), *(header.read_bytes() for header in headers))


class Toolchain:
    """Builds for `target` in the scratch folder `folder`. Safe to use from several threads."""

    def __init__(self, target: Target, folder: Path) -> None:
        self.target = target
        self.folder = folder
        self._cache = Cache()

    def kernel_object(self, source: str) -> Path:
        processor = self.target.processor
        wide = ["-mprefer-vector-width=512"] if processor.vector_bytes == 64 else []
        return self._object(source, [*_KERNEL_FLAGS, f"-mcpu={processor.model}", *wide])

    def baseline_object(self, source: str, level: str = "-O2") -> Path:
        """Code that runs on any processor of the architecture, before its features are checked."""
        return self._object(source, [level, "-mcpu=baseline"])

    def _object(self, source: str, flags: Sequence[str]) -> Path:
        options = ["-target", f"{self.target.triple}.{_OLDEST_GLIBC}", *_COMMON_FLAGS, *flags]
        key = content_key(toolchain_key(), *options, source)
        result = self.folder / f"{key}.o"
        if self._cache.fetch(key, result):
            return result
        result.with_suffix(".c").write_text(source, encoding="utf-8")
        includes = [f"-I{folder}" for folder in _INCLUDES]
        self.run("cc", *options, *includes, "-c", f"{key}.c", "-o", result.name)
        self._cache.store(key, result)
        return result

    def assemble(self, name: str, source: str) -> Path:
        """Bypasses `zig cc` and its cache, which does not notice that an included file changed."""
        (self.folder / f"{name}.s").write_text(source, encoding="utf-8")
        self.run("clang", f"--target={self.target.triple}", "-c", f"{name}.s", "-o", f"{name}.o")
        return self.folder / f"{name}.o"

    def run(self, *arguments: str) -> None:
        scratch = str(self.folder / "zig")
        environment = {
            **os.environ,
            "ZIG_GLOBAL_CACHE_DIR": scratch,
            "ZIG_LOCAL_CACHE_DIR": scratch,
        }
        for variable in ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH"):
            environment.pop(variable, None)
        try:
            done = subprocess.run(
                [zig(), *arguments],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=False,
            )
        except OSError as error:
            raise ToolchainError(f"cannot run {zig()}: {error.strerror}") from None
        if done.returncode:
            log = done.stderr.decode(errors="replace").strip()[:4000]
            raise ToolchainError(
                f"`zig {arguments[0]}` failed with status {done.returncode}: {log}"
            )
