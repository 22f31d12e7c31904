"""We declare the drivers' interfaces, and ctypes our own. These hold them against the headers."""

import ctypes
from pathlib import Path

import pytest
from bindings.programs import INCLUDE, run
from support import tool

from tensorsmith.compiler.codegen.toolchain import RUNTIME
from tensorsmith.runtime import abi


def agrees_with_vendor(*flags):
    source = Path(__file__).with_name("vendor_headers.cpp")
    run(tool("g++"), "-std=c++17", "-fsyntax-only", f"-I{RUNTIME / 'c/gpu'}", *flags, source)


def test_cuda():
    headers = pytest.importorskip("nvidia", reason="nvidia-cuda-runtime has cuda.h").__path__
    found = [path for folder in headers for path in Path(folder).glob("*/include/cuda.h")]
    header = found[0] if found else pytest.skip("nvidia-cuda-runtime has cuda.h")
    agrees_with_vendor("-DCHECK_CUDA", "-isystem", header.parent)


def test_opencl():
    if not Path("/usr/include/CL/cl.h").exists():
        pytest.skip("opencl-c-headers is not installed")
    agrees_with_vendor()


def test_our_structures_in_ctypes(tmp_path):
    lines = ["#include <tensorsmith.h>"]
    for structure in abi.DeviceInfo, abi.DeviceCode, abi.CallOptions, abi.Devices, abi.Library:
        name = f"TS{structure.__name__}"
        lines.append(f'_Static_assert(sizeof({name}) == {ctypes.sizeof(structure)}, "");')
        for field, _ in structure._fields_:
            offset = getattr(structure, field).offset
            lines.append(f'_Static_assert(offsetof({name}, {field}) == {offset}, "");')
    (tmp_path / "layout.c").write_text("\n".join(lines))
    run(tool("gcc"), "-fsyntax-only", INCLUDE, tmp_path / "layout.c")
