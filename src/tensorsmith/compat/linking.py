"""TVM's way to a library in two steps: save an object file, then link it."""

from __future__ import annotations

import mmap
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import tensorsmith as ts
from tensorsmith.codegen.cache import scratch_folder
from tensorsmith.codegen.linkers import link_shared
from tensorsmith.codegen.toolchain import Toolchain
from tensorsmith.errors import LibraryError, ToolchainError
from tensorsmith.files import StrPath, open_file, replacing
from tensorsmith.runtime.description import read_description

_PREFIX = "saved"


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


def create_shared(
    output: StrPath,
    objects: StrPath | Sequence[StrPath],
    options: Sequence[str] | None = None,
    cc: str | None = None,
) -> None:
    """One saved module needs no compiler on this machine. All else goes to `cc`, or to "c++"."""
    paths = [objects] if isinstance(objects, str | os.PathLike) else list(objects)
    target = _target_of(paths[0]) if len(paths) == 1 and not options and not cc else None
    with scratch_folder() as folder:
        if target:
            (folder / "module.o").symlink_to(os.path.abspath(paths[0]))
            library = link_shared(Toolchain(target, folder), [folder / "module.o"])
        else:
            library = folder / "library"
            run_tool([cc or "c++", "-shared", "-fPIC", "-o", library, *paths, *(options or ())])
        _copy(library, output, 0o777)


def run_tool(command: Sequence[StrPath]) -> None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        log = done.stderr.decode(errors="replace").strip()
        raise ToolchainError(f"`{shlex.join(map(str, command))}` failed: {log}")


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
