"""Joins kernels, entries, weights, the description and the runtime into one shared library.

We call lld ourselves, against stubs that name what the library may import. That takes
milliseconds, where `zig cc` would first build a libc, and it makes any other import a link error.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from tensorsmith.codegen.c_program import host_unit, kernels_unit
from tensorsmith.codegen.toolchain import RUNTIME, Toolchain
from tensorsmith.ir.intrinsics import INTRINSICS
from tensorsmith.ir.program import Program
from tensorsmith.runtime.description import FORMAT_VERSION, HEADER, MAGIC

# Each array with its offset in the block of weights, in increasing order.
Weights: TypeAlias = Sequence[tuple[int, NDArray[Any]]]

_LIBC = """__tls_get_addr bcmp calloc clock_gettime close free getenv getpid madvise malloc memchr
memcmp memcpy memmove memset open posix_memalign read realloc sched_getaffinity sched_yield
sigfillset snprintf strcmp strcspn strlen strrchr strstr strtol strtoll syscall sysconf vsnprintf"""
# The C compiler turns some calls into others.
_LIBM = [
    "fmod",
    "exp2",
    "exp10",
    "ldexp",
    "sincos",
    *sorted({f.libm for f in INTRINSICS.values() if f.libm}),
]
_IMPORTS = {
    "libc.so.6": _LIBC.split(),
    "libm.so.6": [name + suffix for name in _LIBM for suffix in ("", "f")],
}
# A run of the compiler costs about as much as a small kernel, so many kernels share runs.
_MOST_UNITS = 64


def link_library(
    program: Program,
    weights: Weights,
    description: dict[str, Any],
    toolchain: Toolchain,
    advance: Callable[[int, int], None],
) -> Path:
    """Build the library in the toolchain's folder. `advance` hears of each finished step."""
    kernels = program.kernels
    units = [kernels_unit(kernels[at::_MOST_UNITS]) for at in range(min(len(kernels), _MOST_UNITS))]
    runtime = [path.read_text() for path in sorted((RUNTIME / "c").glob("*.c"))]
    jobs: list[Callable[[], Path]] = [
        partial(_data_object, toolchain, weights, description),
        *(partial(toolchain.kernel_object, unit) for unit in units),
        partial(toolchain.baseline_object, host_unit(program, description), "-O1"),
        *(partial(toolchain.baseline_object, source) for source in runtime),
        *(partial(_stub, toolchain, name) for name in _IMPORTS),
    ]
    inputs = []
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        for path in pool.map(lambda job: job(), jobs):
            inputs.append(path.name)
            advance(len(inputs), len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    hardening = ["-z", "defs", "-z", "now", "-z", "noexecstack", "-Bsymbolic"]
    options = ["--gc-sections", "--as-needed", "--eh-frame-hdr", "--hash-style=both", *hardening]
    toolchain.run("ld.lld", "-shared", *options, *inputs, "-o", "library.so")
    library = toolchain.folder / "library.so"
    _record_length(library)
    return library


def _stub(toolchain: Toolchain, soname: str) -> Path:
    source = "".join(
        f".globl {name}\n.type {name}, %function\n{name}:\n" for name in _IMPORTS[soname]
    )
    stub = toolchain.assemble(soname, source)
    toolchain.run("ld.lld", "-shared", "-soname", soname, stub.name, "-o", soname)
    return toolchain.folder / soname


def _data_object(toolchain: Toolchain, weights: Weights, description: dict[str, Any]) -> Path:
    """The description, in a note so that it lies at the start of the file, and the weights."""
    text = json.dumps(description).encode()
    record = HEADER.pack(MAGIC, FORMAT_VERSION, len(text), 0) + text + b"\0"
    owner = b"tensorsmith\0"
    note = struct.pack("<III", len(owner), len(record), 1) + owner
    (toolchain.folder / "note.bin").write_bytes(note + record)
    with (toolchain.folder / "weights.bin").open("wb") as file:
        for offset, array in weights:
            file.seek(offset)
            file.write(array.reshape(-1).view("uint8").data)
    # On x86-64 this section may lie more than 2 GB from the code.
    large = toolchain.target.processor.architecture == "x86_64"
    source = f"""
        .section .note.tensorsmith, "a", %note
        .balign 4
        .globl ts_description
        .hidden ts_description
        .set ts_description, . + {len(note) + HEADER.size}
        .incbin "note.bin"
        .balign 4

        .section {'.lrodata, "al"' if large else '.rodata.weights, "a"'}, %progbits
        .balign 64
        .globl ts_weights
        .hidden ts_weights
        ts_weights: .incbin "weights.bin"
    """
    return toolchain.assemble("data", source)


def _record_length(library: Path) -> None:
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        start = data.find(MAGIC)
        HEADER.pack_into(data, start, *HEADER.unpack_from(data, start)[:-1], len(data))
