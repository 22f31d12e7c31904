"""One library with code for several processors."""

import json
from functools import cache

import numpy as np
import pytest
from compiler.codegen.foreign import run_elsewhere
from support import assert_close, normal
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith import ops, te
from tensorsmith.cli.main import app
from tensorsmith.compiler.ops.quantization import dequantize

X86 = ts.Target("x86_64-linux-gnu", cpu=["x86-64-v4-vnni", "x86-64-v2", "x86-64-v3"])
ARM = ts.Target("aarch64-linux-gnu", cpu=["armv8-a", "armv8-a-i8mm"])
LEVELS = np.random.default_rng(0).integers(-128, 128, (96, 160), "int8")
INPUTS = normal(5, 96), LEVELS.view("uint8")[:7, :96].copy()


def layers(x, levels, weight):
    one = np.ones((), np.float32)
    return ops.relu(x @ normal(96, 80)), dequantize(levels, one) @ dequantize(weight, one)


@cache
def graph():
    graph = ts.Graph()
    inputs = graph.input("x", (5, 96)), graph.input("levels", (7, 96), "uint8")
    for at, y in enumerate(layers(*inputs, graph.constant(LEVELS))):
        graph.output(f"y{at}", y)
    return graph


@cache
def compiled(target):
    return ts.compile(graph(), target)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def assert_right(found):
    for one, wanted in zip(found, layers(*INPUTS, LEVELS), strict=True):
        assert_close(one, wanted)


def test_the_weights_are_there_once(tmp_path):
    compiled(X86).export_library(tmp_path / "all.so")
    assert_right(ts.load_module(tmp_path / "all.so")(*INPUTS))
    facts = json.loads(command("inspect", tmp_path / "all.so", "--json"))
    assert facts["weight_bytes"] < 1.05 * (96 * 80 * 4 + LEVELS.size)
    here = [p.name for p in X86.levels if {*p.features} <= {*ts.Target().processor.features}]
    assert facts["cpu_here"] == here[-1]
    assert "x86-64-v2 x86-64-v3 x86-64-v4-vnni" in command("inspect", tmp_path / "all.so")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "processor"), [(X86, "Nehalem"), (X86, "Haswell"), (ARM, "cortex-a53"), (ARM, "max")]
)
def test_each_processor_runs_what_it_can(target, processor, tmp_path):
    assert_right(run_elsewhere(compiled(target), target, INPUTS, tmp_path, processor))


@pytest.mark.slow
def test_the_best_level_is_the_one_that_runs(tmp_path):
    """Only a fused multiply-add keeps the last bit of the square."""
    x = te.placeholder(8, name="x")
    y = te.compute(8, lambda i: x[i] * x[i] - (1 + 2.0**-11), "y")
    module = ts.build(te.create_schedule(y.op), [x, y], X86)
    inputs = [np.full(8, 1 + 2.0**-12, np.float32)]
    for processor, expected in (("Nehalem", 0), ("Haswell", 2.0**-24)):
        (found,) = run_elsewhere(module, X86, inputs, tmp_path, processor)
        assert found[0] == expected
    with pytest.raises(RuntimeError, match="lacks ssse3"):
        run_elsewhere(module, X86, inputs, tmp_path, "qemu64")


def test_weights_apart_serve_every_level(tmp_path):
    compiled(X86).export_library(tmp_path / "code.so", params=tmp_path / "all.params")
    module = ts.load_module(tmp_path / "code.so")
    module.load_params(tmp_path / "all.params")
    assert_right(module(*INPUTS))


def test_what_is_for_one_processor_says_so(tmp_path):
    with pytest.raises(ts.Error, match="C source is for one processor"):
        compiled(X86).export_library(tmp_path / "model.c")
    with pytest.raises(ts.Error, match="a graph is for one processor"):
        compiled(X86).export_library(tmp_path / "a.so", params=tmp_path / "p", graph=tmp_path / "g")
    with pytest.raises(ts.Error, match="a tuning log is for one processor"):
        ts.compile(graph(), X86, tuning=tmp_path / "log")
    with pytest.raises(ts.Error, match="unknown x86_64 processor 'armv8-a'"):
        ts.Target("x86_64-linux-gnu", cpu=["x86-64-v2", "armv8-a"])
