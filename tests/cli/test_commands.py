"""The commands, run as a user runs them."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
import typer
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith.cli.compile_flags import CompileFlags
from tensorsmith.cli.main import app

MODEL = """
<ir_version: 8, opset_import: ["": 17], metadata_props: ["licence": "CC0"]>
classify (float[batch, 4] data) => (float[batch, 3] scores) {
    product = MatMul(data, weight)
    scores = Relu(product)
}
"""
WEIGHT = normal(4, 3)


def tensorsmith(*arguments, folder):
    command = [sys.executable, "-m", "tensorsmith", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def succeeds(*arguments, folder):
    done = tensorsmith(*arguments, folder=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fails(*arguments, folder):
    """The one line that a failed command ends with, after any lines of progress."""
    done = tensorsmith(*arguments, folder=folder)
    (line,) = (line for line in done.stderr.splitlines() if not line.endswith("..."))
    assert done.returncode == 1
    assert line.startswith("error: ")
    return line


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("a földer")
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "weight"))
    onnx.save(model, path / "model.onnx")
    np.save(path / "x.npy", normal(2, 4))
    done = tensorsmith("compile", "model.onnx", "-o", "model.so", folder=path)
    assert "wrote model.so" in done.stdout, done.stderr
    assert "reading..." in done.stderr
    return path


def test_version(tmp_path):
    assert succeeds("--version", folder=tmp_path) == f"tensorsmith {ts.__version__}\n"


def test_run(folder):
    shown = succeeds("run", "model.so", "--input", "data=x.npy", "-o", "y.npz", folder=folder)
    assert "scores: float32[2, 3]" in shown
    assert_close(np.load(folder / "y.npz")["scores"], np.maximum(normal(2, 4) @ WEIGHT, 0))


@pytest.mark.slow
def test_a_gpu_and_its_host(folder):
    options = "--target", "metal", "--host", "aarch64-ios"
    succeeds("compile", "model.onnx", "-o", "phone.dylib", *options, folder=folder)
    assert "aarch64-ios" in succeeds("inspect", "phone.dylib", folder=folder)
    refusal = fails("compile", "model.onnx", *options, "--arch", "sm_86", folder=folder)
    assert "only cuda takes an arch" in refusal


def test_weights_apart_from_the_code(folder):
    succeeds("compile", "model.onnx", "-o", "bare.so", "--params", "bare.params", folder=folder)
    succeeds(
        "run", "bare.so", "--params", "bare.params", "-i", "x.npy", "-o", "y.npy", folder=folder
    )
    assert_close(np.load(folder / "y.npy"), np.maximum(normal(2, 4) @ WEIGHT, 0))


@pytest.mark.parametrize("value", ["[[1,0,0,0]]", "one.npy"])
def test_an_input_fixed_as_a_constant(folder, value):
    np.save(folder / "one.npy", np.float32([[1, 0, 0, 0]]))
    succeeds(
        "compile", "model.onnx", "-o", "fixed.so", "--constant", f"data={value}", folder=folder
    )
    assert_close(ts.load_module(folder / "fixed.so").run({})["scores"], np.maximum(WEIGHT[:1], 0))


def test_inspect(folder):
    text = succeeds("inspect", "model.so", folder=folder)
    for line in ("function main", "data: float32[batch, 4]", "scores: float32[batch, 3]", "CC0"):
        assert line in text


def test_inspect_reads_a_library_for_another_machine(folder):
    other = "x86_64" if os.uname().machine == "aarch64" else "aarch64"
    options = ("--target", f"{other}-linux-gnu", "--shape", "data=5,4")
    succeeds("compile", "model.onnx", "-o", "other.so", *options, folder=folder)
    description = json.loads(succeeds("inspect", "other.so", "--json", folder=folder))
    assert description["target"]["triple"] == f"{other}-linux-gnu"
    assert description["functions"][0]["outputs"][0]["shape"] == [5, 3]
    assert f"compiled for {other}" in fails("run", "other.so", "-i", "x.npy", folder=folder)


@pytest.mark.parametrize("name", ["model.so", "model.onnx"])
def test_bench(folder, name):
    options = ("--shape", "data=8,4", "--threads", "1", "--seconds", "0", "--json")
    figures = json.loads(succeeds("bench", name, *options, folder=folder))
    assert 0 < figures["min_ms"] <= figures["median_ms"] <= figures["max_ms"]
    assert figures["threads"] == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compile nowhere.onnx", "nowhere.onnx: no such file"),
        ("compile . -o out.so", "it is a folder"),
        ("compile model.so -o out.so", "not an ONNX model: it is a native library"),
        ("compile model.onnx -o model.onnx", "would replace the model"),
        ("compile model.onnx -o no/out.so", "there is no folder"),
        ("compile model.onnx -o out.so --shape data=1,-4", "cannot read --shape"),
        ("compile model.onnx -o out.so --shape image=1,4", "the inputs are 'data'"),
        ("compile model.onnx -o out.so --target vax", "'vax'"),
        ("inspect model.onnx", "not a tensorsmith library"),
        ("run model.so", "'data' is missing"),
        ("run model.so --input image=x.npy", "data: float32[batch, 4]"),
        ("bench model.so", "open sizes"),
    ],
)
def test_mistakes(folder, arguments, cause):
    assert cause in fails(*arguments.split(), folder=folder)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (normal(2, 5), "(2, 5), expected (batch, 4)"),
        (np.ones((2, 4), np.int32), "int32, expected float32"),
    ],
)
def test_a_wrong_input_says_what_was_expected(folder, tmp_path, array, cause):
    np.save(tmp_path / "wrong.npy", array)
    assert cause in fails("run", folder / "model.so", "--input", "data=wrong.npy", folder=tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: b"", "is empty"),
        (lambda model: model[: len(model) // 2], "cut short"),
        (lambda model: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (lambda model: b"PK\x03\x04" + bytes(60), "PyTorch checkpoint"),
        (lambda model: b"just some notes\n", "not an ONNX model"),
    ],
)
def test_a_bad_model_leaves_the_old_library(folder, tmp_path, damage, cause):
    (tmp_path / "bad.onnx").write_bytes(damage((folder / "model.onnx").read_bytes()))
    (tmp_path / "old.so").write_bytes(b"the old library")
    assert cause in fails("compile", "bad.onnx", "-o", "old.so", folder=tmp_path)
    assert (tmp_path / "old.so").read_bytes() == b"the old library"


def test_unsupported_operators_are_listed_together(tmp_path):
    model = """
    <ir_version: 8, opset_import: ["": 17, "acme": 1]>
    odd (float[2] x) => (float[2] y) {
        [first] a = acme.Twist(x)
        [second] b = acme.Twist(a)
        [third] y = acme.Shout(b)
    }
    """
    onnx.save(onnx.parser.parse_model(model), tmp_path / "odd.onnx")
    line = fails("compile", "odd.onnx", folder=tmp_path)
    assert "acme.Shout (at 'third'), acme.Twist (at 'first', 'second')" in line


def test_every_command_that_compiles_takes_the_same_options():
    commands = typer.main.get_command(app).commands
    shared = {field.name for field in dataclasses.fields(CompileFlags)}
    for name in ("compile", "check", "bench", "profile", "tune"):
        assert shared <= {parameter.name for parameter in commands[name].params}


def test_bench_takes_constants_but_not_for_a_library(tmp_path):
    text = "g (float[2, 3] x, int64[1] a) => (float[] y) { y = Unsqueeze(x, a) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    onnx.save(model, tmp_path / "m.onnx")
    ts.compile(model, constants={"a": [1]}).export_library(tmp_path / "m.so")
    options = "--constant", "a=1", "--seconds", "0"
    assert "median" in succeeds("bench", "m.onnx", *options, folder=tmp_path)
    assert "--constant is for compiling" in fails("bench", "m.so", *options, folder=tmp_path)
