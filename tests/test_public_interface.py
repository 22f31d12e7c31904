"""Programs keep working: a pinned line may gain optional parameters, and must never go."""

import subprocess

import pytest
from public_interface import PINNED, listing
from support import tool

import tensorsmith as ts
from tensorsmith import te


def test_the_interface_is_the_pinned_one():
    for package in ("tensorflow", "torch"):
        pytest.importorskip(package)
    pinned, found = set(PINNED.read_text().splitlines()), set(listing())
    assert not pinned - found, "programs rely on these"
    assert not found - pinned, "to keep these for good, run: python tests/public_interface.py"


def test_a_library_exports_just_these_symbols(tmp_path):
    a = te.placeholder((4,), name="a")
    b = te.compute(a.shape, lambda i: a[i] + 1, name="b")
    ts.build(te.create_schedule(b.op), [a, b], "x86_64-linux-gnu", "addone").export_library(
        tmp_path / "addone.so"
    )
    table = subprocess.check_output([tool("nm"), "-D", "--defined-only", tmp_path / "addone.so"])
    functions = ("addone", "main", "_metadata_addone", "_metadata_main")
    functions += ("tensorsmith_describe", "tensorsmith_load_params")
    expected = {"tensorsmith_library", *(f"__tvm_ffi_{name}" for name in functions)}
    assert set(table.decode().split()[2::3]) == expected
