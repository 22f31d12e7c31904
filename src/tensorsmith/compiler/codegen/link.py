"""Compiles kernels, entries, data and the runtime to objects, and joins them into a library."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tensorsmith.common.target import Target
from tensorsmith.compiler.codegen.c_program import host_unit
from tensorsmith.compiler.codegen.library_data import Data, check_size, data_object
from tensorsmith.compiler.codegen.linkers import has_soname, link_shared
from tensorsmith.compiler.codegen.runtime_parts import Parts, parts_for, runtime_unit
from tensorsmith.compiler.codegen.toolchain import Toolchain
from tensorsmith.compiler.ir.program import Program
from tensorsmith.compiler.ir.stmt import ForeignCode, HostCall
from tensorsmith.compiler.ir.traverse import walk_stmt
from tensorsmith.runtime.checksums import seal
from tensorsmith.runtime.cores import build_pool

SHARED = "#define TS_SHARED\n"
# Keeps room for the longest name that a file can have.
_UNNAMED = "unnamed.so".rjust(255, "_")


def runtime_object(toolchain: Toolchain, prelude: str = SHARED, parts: Parts = ()) -> Path:
    return toolchain.baseline_object(prelude + runtime_unit(toolchain.target.kind, parts))


def foreign_code(program: Program) -> list[ForeignCode]:
    statements = (s for f in (*program.kernels, *program.entries) for s in walk_stmt(f.body))
    return list(dict.fromkeys(s.code for s in statements if isinstance(s, HostCall) and s.code))


def compile_objects(
    program: Program,
    data: Data,
    toolchain: Toolchain,
    prelude: str,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> list[Path]:
    """The objects of a library, of which the first has its data. `prelude` starts each source."""
    check_size(data, toolchain.target)

    def jobs() -> Iterator[Callable[[], Path]]:
        """One is printed while those before it compile."""
        yield partial(data_object, toolchain, data, prelude)
        yield partial(runtime_object, toolchain, prelude, parts_for(data))
        # A GPU's program has none. All that is left of its kernels goes with the entries.
        for code, level in zip((program, *program.upgrades), toolchain.target.levels, strict=True):
            yield from (partial(toolchain.kernel_object, prelude + c, level) for c in code.sources)
        host = host_unit(program, data)
        yield partial(toolchain.baseline_object, prelude + host, "-O1")

    objects = []
    pool = build_pool()
    try:
        futures = [pool.submit(job) for job in jobs()]
        for future in futures:
            objects.append(future.result())
            advance(len(objects), len(futures))
    finally:
        pool.shutdown(cancel_futures=True)
    return objects + list({p: 0 for code in foreign_code(program) for p in code.objects(toolchain)})


def link_library(
    program: Program, data: Data, toolchain: Toolchain, advance: Callable[[int, int], None]
) -> Path:
    """Build the library in the toolchain's folder. `advance` hears of each finished step."""
    objects = compile_objects(program, data, toolchain, SHARED, advance)
    imported = {path: 0 for code in foreign_code(program) for path in code.libraries(toolchain)}
    library = link_shared(toolchain, [*objects, *imported], _UNNAMED)
    with library.open("r+b") as file:
        seal(file)
    return library


def name_library(file: BinaryIO, target: Target, name: str) -> None:
    """Give a copy of what `link_library` built its file's name, where the system needs that."""
    if has_soname(target):
        file.flush()
        with mmap.mmap(file.fileno(), 0) as image:
            image.seek(image.find(_UNNAMED.encode()))
            image.write(os.fsencode(name).ljust(len(_UNNAMED), b"\0"))
        seal(file)
