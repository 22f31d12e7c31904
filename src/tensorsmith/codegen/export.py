"""The forms of a library that become part of a program: an object, an archive, and C source.

Every symbol takes the library's name as a prefix, so that a program can hold several.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tensorsmith.codegen.c_program import host_unit
from tensorsmith.codegen.cache import content_key
from tensorsmith.codegen.data import Data
from tensorsmith.codegen.foreign import foreign_code
from tensorsmith.codegen.link import compile_objects, runtime_unit
from tensorsmith.codegen.toolchain import INCLUDES, Toolchain
from tensorsmith.errors import ArgumentError, UnsupportedError
from tensorsmith.files import replacing
from tensorsmith.ir.program import Program

_SYMBOL = re.compile(r"\b(?:ts_|kernel_|__tvm_ffi_)\w+")
_INCLUDE = re.compile(r'^#include "([\w.]+)"$', re.MULTILINE)
_ARCHIVE_FORMATS = {"ELF": "gnu", "WebAssembly": "gnu", "Mach-O": "darwin", "PE": "coff"}


def is_embeddable(path: Path) -> bool:
    return path.suffix.lower() in _WRITERS


def export(program: Program, data: Data, toolchain: Toolchain, path: Path) -> None:
    """Write the form that the suffix of `path` names, and beside it a header."""
    name = _name(path)
    _WRITERS[path.suffix.lower()](program, replace(data, prefix=f"{name}_"), toolchain, path)
    _write_text(path.with_suffix(".h"), _header(name))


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


def _renaming(program: Program, data: Data, toolchain: Toolchain) -> str:
    source = _with_headers(runtime_unit(toolchain.target.kind) + host_unit(program, data))
    names = {symbol: data.prefix + symbol for symbol in sorted(set(_SYMBOL.findall(source)))}
    names["tensorsmith_library"] = f"{data.prefix}library"
    return "".join(f"#define {old} {new}\n" for old, new in names.items())


def _header(name: str) -> str:
    guard = f"TENSORSMITH_{name}_H"
    return _with_headers(
        f"/* The interface of {name}, written by tensorsmith. */\n"
        f'#ifndef {guard}\n#define {guard}\n\n#include "tensorsmith.h"\n'
        '#ifdef __cplusplus\nextern "C"\n#endif\n'
        f"const TSLibrary* {name}_library(void);\n\n#endif\n"
    )


def _objects(program: Program, data: Data, toolchain: Toolchain) -> list[str]:
    objects = compile_objects(program, data, toolchain, _renaming(program, data, toolchain))
    return [path.name for path in objects]


def _write_object(program: Program, data: Data, toolchain: Toolchain, path: Path) -> None:
    if toolchain.system.format != "ELF":
        raise UnsupportedError(
            f"objects for {toolchain.target.triple} cannot be merged into one",
            hint=f"write a static library, {path.with_suffix('.a').name}",
        )
    objects = _objects(program, data, toolchain)
    toolchain.run("ld.lld", "-r", "--mmap-output-file", *objects, "-o", "merged.o")
    _copy(toolchain.folder / "merged.o", path)


def _write_archive(program: Program, data: Data, toolchain: Toolchain, path: Path) -> None:
    kind = f"--format={_ARCHIVE_FORMATS[toolchain.system.format]}"
    toolchain.run("ar", kind, "rcsD", "archive.a", *_objects(program, data, toolchain))
    _copy(toolchain.folder / "archive.a", path)


def _write_source(program: Program, data: Data, toolchain: Toolchain, path: Path) -> None:
    if foreign_code(program):
        raise UnsupportedError(
            "a model with a C++ plugin cannot be written as C source",
            hint=f"write a static library, {path.with_suffix('.a').name}",
        )
    # The source needs only those features of the processor that its compiler is told to use.
    target = {**data.description["target"], "features": []}
    data = replace(data, description={**data.description, "target": target})
    weights = path.with_name(f"{_name(path)}.weights")
    with replacing(weights) as file:
        data.write(file)
    # Compiler caches do not look into a file that the assembler includes, so its hash is here.
    digest = content_key(*(array.reshape(-1).view("uint8").data for _, array in data.weights))
    parts = [
        f"/* Written by tensorsmith. Compile it with -I and the folder of {weights.name},\n"
        f" * whose contents have the fingerprint {digest[:32]}. */",
        _renaming(program, data, toolchain),
        runtime_unit(toolchain.target.kind),
        host_unit(program, data, with_kernels=True),
        data.includer(weights.name),
    ]
    _write_text(path, _with_headers("\n".join(parts)))


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _copy(source: Path, path: Path) -> None:
    with source.open("rb") as built, replacing(path) as file:
        shutil.copyfileobj(built, file)


_WRITERS: dict[str, Callable[[Program, Data, Toolchain, Path], None]] = {
    ".o": _write_object,
    ".obj": _write_object,
    ".a": _write_archive,
    ".lib": _write_archive,
    ".c": _write_source,
}
