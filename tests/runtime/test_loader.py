"""Files that are not whole libraries of ours, and libraries that change while loaded."""

import os
import struct
import subprocess
import sys

import pytest
from numpy.testing import assert_array_equal
from runtime.samples import IMAGE, bad_libraries
from support import normal, tool

import tensorsmith as ts
from tensorsmith.runtime.description import HEADER, MAGIC

A = normal(2, 3)


def test_bad_files(arithmetic_path, tmp_path):
    for path, message in bad_libraries(arithmetic_path, tmp_path).items():
        with pytest.raises(OSError, match=message) as caught:
            ts.load_module(path)
        assert isinstance(caught.value, ts.Error)
        assert path.name in str(caught.value)


def test_every_truncation(arithmetic_path, tmp_path):
    data, path = arithmetic_path.read_bytes(), tmp_path / "short.so"
    path.write_bytes(data)
    for length in [len(data) - 1, *range(len(data) - 2, 2000, -211), *range(2000, 3, -1)]:
        os.truncate(path, length)
        with pytest.raises(ts.Error, match=f"cut short: it has {length:,} of"):
            ts.load_module(path)


def test_a_damaged_description(arithmetic_path, tmp_path):
    data = arithmetic_path.read_bytes()
    for old, new in (b'{"compiler"', b"?" * 11), (b'"triple"', b'"tripod"'):
        (tmp_path / "damaged.so").write_bytes(data.replace(old, new))
        with pytest.raises(ts.Error, match="its description cannot be read"):
            ts.load_module(tmp_path / "damaged.so")


def test_a_stripped_library_loads(arithmetic_path, tmp_path):
    path = tmp_path / "stripped.so"
    subprocess.run([tool("strip"), arithmetic_path, "-o", path], check=True)
    data = path.read_bytes()
    assert len(data) < HEADER.unpack_from(data, data.find(MAGIC))[-1]
    assert_array_equal(ts.load_module(path)(A, A)[0], A + A)


def test_the_recorded_length_stands_in_for_a_missing_section_table(arithmetic_path, tmp_path):
    data = bytearray(arithmetic_path.read_bytes())
    struct.pack_into("<Q", data, 40, 0)
    struct.pack_into("<HH", data, 60, 0, 0)
    (tmp_path / "short.so").write_bytes(data[: len(data) // 2])
    with pytest.raises(ts.Error, match=f"of {len(data):,} bytes"):
        ts.load_module(tmp_path / "short.so")


def test_replacing_a_loaded_library(arithmetic, network, tmp_path):
    path = tmp_path / "module.so"
    arithmetic.export_library(path)
    old = ts.load_module(path)
    network.export_library(path)
    new = ts.load_module(path)
    path.unlink()
    assert_array_equal(old(A, A)[0], A + A)
    assert_array_equal(new(IMAGE)[0], network(IMAGE)[0])


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_export_keeps_the_old_file(arithmetic, tmp_path, monkeypatch, failure):
    def fail(_descriptor):
        raise failure

    (tmp_path / "module.so").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        arithmetic.export_library(tmp_path / "module.so")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_bad_options(arithmetic_path, tmp_path):
    for threads in 0, -1, 1.5, 5000:
        with pytest.raises(ValueError, match="threads"):
            ts.load_module(arithmetic_path, threads=threads)
    with pytest.raises(ValueError, match="only as a shared library"):
        ts.load_module(arithmetic_path).export_library(tmp_path / "module.a")


def test_loading_imports_nothing_of_the_compiler(arithmetic_path):
    script = (
        "import sys, tensorsmith as ts; ts.load_module(sys.argv[1])([[1]], [[2]]);"
        "print(*sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = subprocess.check_output(
        [sys.executable, "-c", script, arithmetic_path], env=environment, text=True
    ).split()
    heavy = {"onnx", "torch", "rich", "typer", "ml_dtypes", "ziglang", "tensorsmith.compiler.ir"}
    assert "tensorsmith.runtime" in loaded
    assert not heavy.intersection(loaded)
