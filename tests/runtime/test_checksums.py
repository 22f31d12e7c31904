"""Damage is noticed, and the tools that users apply to libraries are not taken for it."""

import hashlib
import json
import os
import random
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from bindings.programs import INCLUDE
from runtime.samples import IMAGE, small_network
from support import assert_close, tool
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith.cli.main import app
from tensorsmith.runtime.checksums import verify
from tensorsmith.runtime.description import MAGIC, read_description

TRIPLES = [
    "cpu",
    *(
        pytest.param(triple, marks=pytest.mark.slow)
        for triple in (
            *("aarch64-linux-android", "aarch64-macos", "x86_64-macos", "aarch64-ios"),
            *("x86_64-windows-gnu", "wasm32-wasi"),
        )
    ),
]


def exported(triple, folder, **options):
    ts.compile(small_network(), triple).export_library(folder / "libnet.so", **options)
    return folder / "libnet.so"


def covered(path):
    with path.open("rb") as file:
        read_description(file, path)
        return verify(file, path)


def inspect(path):
    result = CliRunner().invoke(app, ["inspect", "--json", str(path)], catch_exceptions=False)
    return json.loads(result.output)


def flips(path, places):
    """Flips one bit of each of the bytes in turn."""
    data, choose = path.read_bytes(), random.Random(0)
    with path.open("r+b") as file:
        for at in places:
            os.pwrite(file.fileno(), bytes([data[at] ^ 1 << choose.randrange(8)]), at)
            yield at
            os.pwrite(file.fileno(), data[at : at + 1], at)


@pytest.mark.parametrize("triple", TRIPLES)
def test_one_flipped_bit_anywhere_in_a_library(triple, tmp_path):
    path = exported(triple, tmp_path)
    assert inspect(path)["checksum_covers"] == "file"
    data = path.read_bytes()
    size, record, seal = len(data), data.find(MAGIC), data.find(b"\0checksum")
    edges = [*range(2000), *range(record, record + 40), *range(seal, seal + 40)]
    for _ in flips(path, [*edges, *range(0, size, 101), *range(size - 1500, size)]):
        with pytest.raises(ts.Error):
            covered(path)


@pytest.mark.parametrize("triple", TRIPLES)
def test_a_stripped_library_keeps_the_checksum_of_its_code_and_data(triple, tmp_path):
    path = exported(triple, tmp_path)
    subprocess.run(
        [
            tool("strip" if triple == "cpu" else "llvm-strip"),
            "-x" if "macos" in triple or "ios" in triple else "-s",
            path,
        ],
        check=True,
    )
    assert covered(path) != "nothing"
    data = path.read_bytes()
    weight = np.float32(small_network().nodes[0].inputs[1].data.flat[0]).tobytes()
    for _ in flips(path, [data.index(weight), data.index(b"cannot allocate")]):
        with pytest.raises(ts.Error, match="checksum does not match"):
            covered(path)


@pytest.mark.slow
@pytest.mark.parametrize("triple", ["aarch64-macos", "x86_64-macos"])
@pytest.mark.parametrize("edit", [("-id", "@rpath/other.dylib"), ("-add_rpath", "/opt/lib")])
def test_a_renamed_library_is_not_damaged(triple, edit, tmp_path):
    path = exported(triple, tmp_path)
    subprocess.run([tool("llvm-install-name-tool-14"), *edit, path], check=True)
    assert covered(path) == "code and data"


@pytest.mark.slow
def test_an_android_library_is_named_after_its_file(tmp_path):
    module = ts.compile(small_network(), "aarch64-linux-android")
    for name in ("libnet.so", "libother.so"):
        module.export_library(tmp_path / name)
        dynamic = subprocess.check_output([tool("readelf"), "-d", tmp_path / name], text=True)
        assert f"soname: [{name}]" in dynamic


@pytest.mark.slow
def test_the_signature_of_a_sealed_library_is_valid(tmp_path):
    data = exported("aarch64-macos", tmp_path).read_bytes()
    directory = data.rindex(b"\xfa\xde\x0c\x02")
    hashes, pages, limit, bits = struct.unpack_from(">16xI8xII3xB", data, directory)
    digests = (
        hashlib.sha256(data[:limit][at << bits : at + 1 << bits]).digest() for at in range(pages)
    )
    assert data[directory + hashes :].startswith(b"".join(digests))


@pytest.mark.slow
@pytest.mark.parametrize("triple", ["aarch64-macos", "x86_64-macos"])
def test_a_mach_o_library_that_ends_in_zeros(triple, tmp_path):
    path, source = exported(triple, tmp_path), Path(__file__).parents[1] / "bindings/plain.c"
    subprocess.run([tool("gcc"), INCLUDE, source, "-ldl", "-o", tmp_path / "plain"], check=True)
    data = path.read_bytes()
    for count in (0, 48, 1000, len(data) // 2):
        path.write_bytes(data[: len(data) - count] + bytes(count))
        with pytest.raises(ts.Error, match="ends in zeros" if count else "was compiled for"):
            ts.load_module(path)
        done = subprocess.run([tmp_path / "plain", path], capture_output=True, text=True)
        assert ("ends in zeros" in done.stdout + done.stderr) == bool(count)


@pytest.mark.slow
def test_a_library_refuses_a_zeroed_tail_whoever_loads_it(tmp_path):
    tvm_ffi, path = pytest.importorskip("tvm_ffi"), exported("cpu", tmp_path)
    data = path.read_bytes()
    weight = np.float32(small_network().nodes[0].inputs[1].data.flat[0]).tobytes()
    path.write_bytes(data[: data.index(weight)].ljust(len(data), b"\0"))
    with pytest.raises(Exception, match="its weights end in zeros"):
        tvm_ffi.load_module(str(path))["main"]()


def test_one_flipped_bit_anywhere_in_a_params_file(tmp_path):
    path = tmp_path / "net.params"
    module = ts.load_module(exported("cpu", tmp_path, params=path))
    assert inspect(path)["checksum_covers"] == "file"
    for _ in flips(path, range(path.stat().st_size)):
        for load in (module.load_params, ts.load_param_dict):
            with pytest.raises(ts.Error):
                load(path)
    module.load_params(path)
    assert_close(module(IMAGE)[0], ts.compile(small_network())(IMAGE)[0])


@pytest.mark.slow
def test_tvm_reads_a_params_file_that_has_a_checksum(tmp_path):
    tvm, path = pytest.importorskip("tvm"), tmp_path / "net.params"
    exported("cpu", tmp_path, params=path)
    theirs, ours = tvm.runtime.load_param_dict(path.read_bytes()), ts.load_param_dict(path)
    assert {str(name): x.numpy().tolist() for name, x in theirs.items()} == {
        name: x.numpy().tolist() for name, x in ours.items()
    }


@pytest.mark.parametrize("size", [2, 600_001])
def test_python_and_c_agree_on_the_checksum_of_any_length(size, tmp_path):
    graph, weight = ts.Graph(), np.random.default_rng(0).integers(1, 256, size + 20, np.uint8)
    graph.output("y", graph.input("x", weight.shape, "uint8") + weight)
    ts.compile(graph).export_library(tmp_path / "net.so", params=tmp_path / "net.params")
    module = ts.load_module(tmp_path / "net.so")
    module.load_params(tmp_path / "net.params")
    assert (module(np.zeros_like(weight)) == weight).all()
