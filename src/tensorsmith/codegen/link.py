"""Compiles kernels, entries, data and the runtime to objects, and joins them into a library."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from tensorsmith.codegen.c_program import host_unit, kernels_unit
from tensorsmith.codegen.data import Data, check_size, data_object
from tensorsmith.codegen.foreign import foreign_libraries, foreign_objects
from tensorsmith.codegen.linkers import link_shared
from tensorsmith.codegen.toolchain import RUNTIME, Toolchain
from tensorsmith.ir.program import Program
from tensorsmith.runtime.description import HEADER, MAGIC

# A run of the compiler costs about as much as a small kernel, so kernels share runs. How they do
# must not depend on this machine, or neither would the library's bytes be the same everywhere.
_KERNELS_PER_UNIT = 6
_MOST_UNITS = 64
_SHARED = "#define TS_SHARED\n"


@cache
def runtime_unit(device: str = "cpu") -> str:
    """The whole runtime as one source. Windows's part is last: its header takes many names."""
    paths = list((RUNTIME / "c").glob("*.c"))
    features = "#ifndef _GNU_SOURCE\n#define _GNU_SOURCE\n#endif\n"
    if device != "cpu":
        paths += [*(RUNTIME / "c/gpu").glob("*.c"), RUNTIME / f"c/gpu/drivers/{device}.c"]
        features += f"#define TS_DEVICE_TYPE TS_{device.upper()}\n"
    paths.sort(key=lambda path: (path.name == "windows.c", path.name))
    return "\n".join([features, *(path.read_text(encoding="utf-8") for path in paths)])


def compile_objects(
    program: Program,
    data: Data,
    toolchain: Toolchain,
    prelude: str,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> list[Path]:
    """The objects of a library, of which the first has its data. `prelude` starts each source."""
    check_size(data, toolchain.target)
    # All that is left of a GPU's kernels is their launches, which go with the entries.
    kernels = () if data.device else program.kernels
    units = min(-(-len(kernels) // _KERNELS_PER_UNIT), _MOST_UNITS)

    def jobs() -> Iterator[Callable[[], Path]]:
        """One is printed while those before it compile."""
        yield partial(data_object, toolchain, data, prelude)
        yield partial(toolchain.baseline_object, prelude + runtime_unit(toolchain.target.kind))
        for at in range(units):
            yield partial(toolchain.kernel_object, prelude + kernels_unit(kernels[at::units]))
        host = host_unit(program, data)
        yield partial(toolchain.baseline_object, prelude + host, "-O1")

    objects = []
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        futures = [pool.submit(job) for job in jobs()]
        for future in futures:
            objects.append(future.result())
            advance(len(objects), len(futures))
    finally:
        pool.shutdown(cancel_futures=True)
    return objects + foreign_objects(program, toolchain)


def link_library(
    program: Program, data: Data, toolchain: Toolchain, advance: Callable[[int, int], None]
) -> Path:
    """Build the library in the toolchain's folder. `advance` hears of each finished step."""
    objects = compile_objects(program, data, toolchain, _SHARED, advance)
    library = link_shared(toolchain, objects + foreign_libraries(program, toolchain))
    if toolchain.system.format == "Mach-O":
        # Its signature covers the description, so the length cannot be filled in afterwards.
        data_object(toolchain, data, _SHARED, library.stat().st_size)
        return link_shared(toolchain, objects)
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as image:
        start = image.find(MAGIC)
        HEADER.pack_into(image, start, *HEADER.unpack_from(image, start)[:-1], len(image))
    return library
