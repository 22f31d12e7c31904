"""The forms of a library that become part of a program: an object, an archive, and C source.

Every symbol takes the library's name as a prefix, so that a program can hold several.
"""

from __future__ import annotations

import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from tensorsmith.common.errors import ArgumentError, UnsupportedError
from tensorsmith.common.files import IsOurs, replacing, starts_with
from tensorsmith.compiler.codegen.c_program import host_unit
from tensorsmith.compiler.codegen.cache import content_key
from tensorsmith.compiler.codegen.library_data import Data
from tensorsmith.compiler.codegen.link import compile_objects, foreign_code
from tensorsmith.compiler.codegen.runtime_parts import parts_for, runtime_unit
from tensorsmith.compiler.codegen.toolchain import INCLUDES, Toolchain
from tensorsmith.compiler.codegen.users_flags import under_users_flags
from tensorsmith.compiler.ir.program import Program
from tensorsmith.runtime.description import MAGIC

_SYMBOL = re.compile(r"\b(?:ts_|kernel_|__tvm_ffi_)\w+")
_INCLUDE = re.compile(r'^#include "([\w.]+)"$', re.MULTILINE)
_ARCHIVE_FORMATS = {"ELF": "gnu", "WebAssembly": "gnu", "Mach-O": "darwin", "PE": "coff"}


def is_embeddable(path: Path) -> bool:
    return path.suffix.lower() in _WRITERS


def side_files(path: Path) -> dict[Path, IsOurs]:
    """What else an export to `path` writes."""
    if not is_embeddable(path):
        return {}
    # libnet.a and libnet.c have one header and two names.
    banner = re.compile(re.escape(_banner("NAME")).replace("NAME", r"\w+").encode())
    found: dict[Path, IsOurs] = {path.with_suffix(".h"): lambda f: bool(banner.match(f.read(512)))}
    if path.suffix.lower() == ".c":
        found[_weights_path(path)] = starts_with(MAGIC)
    return found


def export(program: Program, data: Data, toolchain: Toolchain, path: Path) -> None:
    """Write the form that the suffix of `path` names, and beside it a header."""
    name = _name(path)
    with ExitStack() as files:
        writer = _Writer(program, replace(data, prefix=f"{name}_"), toolchain, path, files)
        _WRITERS[path.suffix.lower()](writer)
        writer.create(path.with_suffix(".h")).write(_header(name).encode())


def _weights_path(path: Path) -> Path:
    return path.with_name(f"{_name(path)}.weights")


def _name(path: Path) -> str:
    stem = path.stem.removeprefix("lib") if path.suffix.lower() == ".a" else path.stem
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    if not name[:1].isalpha() or name in ("ts", "tensorsmith"):
        raise ArgumentError(
            f"the symbols of {path.name} are named after it, and {stem!r} cannot name them",
            hint="start the file's name with a letter, and use neither 'ts' nor 'tensorsmith'",
        )
    return name


def _with_headers(source: str) -> str:
    """`source`, with each of our headers written out where it is first included."""
    seen = set()

    def text(include: re.Match[str]) -> str:
        found = [path for folder in INCLUDES if (path := folder / include[1]).is_file()]
        if not found:
            return include[0]
        if include[1] in seen:
            return ""
        seen.add(include[1])
        return _INCLUDE.sub(text, found[0].read_text(encoding="utf-8"))

    return _INCLUDE.sub(text, source)


def _banner(name: str) -> str:
    return f"/* The interface of {name}, written by tensorsmith. */"


def _header(name: str) -> str:
    guard = f"TENSORSMITH_{name}_H"
    return _with_headers(
        f'{_banner(name)}\n#ifndef {guard}\n#define {guard}\n\n#include "tensorsmith.h"\n'
        '#ifdef __cplusplus\nextern "C"\n#endif\n'
        f"const TSLibrary* {name}_library(void);\n\n#endif\n"
    )


@dataclass
class _Writer:
    """None of the `files` takes its name until all are written."""

    program: Program
    data: Data
    toolchain: Toolchain
    path: Path
    files: ExitStack

    def create(self, output: Path) -> BinaryIO:
        return self.files.enter_context(replacing(output))

    def object(self) -> None:
        if self.toolchain.system.format != "ELF":
            triple = self.toolchain.target.triple
            raise self._refusal(f"objects for {triple} cannot be merged into one")
        self._join("ld.lld", "-r", "--mmap-output-file", "-o")

    def archive(self) -> None:
        self._join("ar", f"--format={_ARCHIVE_FORMATS[self.toolchain.system.format]}", "rcsD")

    def source(self) -> None:
        if foreign_code(self.program):
            raise self._refusal("a model with a C++ plugin cannot be written as C source")
        # The source needs only those features of the processor that its compiler is told to use.
        target = {**self.data.description["target"], "features": []}
        data = replace(self.data, description={**self.data.description, "target": target})
        weights = _weights_path(self.path)
        data.write(self.create(weights))
        # Compiler caches do not look into a file that the assembler includes, so its hash is here.
        digest = content_key(*(array.reshape(-1).view("uint8").data for _, array in data.weights))
        parts = [
            f"/* Written by tensorsmith. Compile it with -I and the folder of {weights.name},\n"
            f" * whose contents have the fingerprint {digest[:32]}. */",
            self._renaming(),
            under_users_flags(self._runtime()),
            host_unit(self.program, data, with_kernels=True),
            data.includer(weights.name),
        ]
        self.create(self.path).write(_with_headers("\n".join(parts)).encode())

    def _refusal(self, cause: str) -> UnsupportedError:
        archive = self.path.with_suffix(".a").name
        return UnsupportedError(cause, hint=f"write a static library, {archive}")

    def _runtime(self) -> str:
        return runtime_unit(self.toolchain.target.kind, parts_for(self.data))

    def _renaming(self) -> str:
        symbols = _SYMBOL.findall(
            _with_headers(self._runtime() + host_unit(self.program, self.data))
        )
        names = {symbol: self.data.prefix + symbol for symbol in sorted(set(symbols))}
        names["tensorsmith_library"] = f"{self.data.prefix}library"
        return "".join(f"#define {old} {new}\n" for old, new in names.items())

    def _join(self, *command: str) -> None:
        """`command` takes its result, and then the objects."""
        objects = compile_objects(self.program, self.data, self.toolchain, self._renaming())
        self.toolchain.run(*command, "joined", *(path.name for path in objects))
        with (self.toolchain.folder / "joined").open("rb") as built:
            shutil.copyfileobj(built, self.create(self.path))


_WRITERS = {
    ".o": _Writer.object,
    ".obj": _Writer.object,
    ".a": _Writer.archive,
    ".lib": _Writer.archive,
    ".c": _Writer.source,
}
