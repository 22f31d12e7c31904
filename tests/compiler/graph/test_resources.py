"""What compiling and running cost, counted in nodes, kernels and bytes."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from compile_scale import measure
from onnx_text import floats, ints, parse
from support import normal

import tensorsmith as ts


def test_equal_nodes_are_computed_once_and_unequal_ones_are_not_merged():
    graph = ts.Graph()
    x = graph.input("x", ("n",))
    graph.output("twice", ts.ops.exp(x * 2.0) + ts.ops.exp(x * 2.0))
    graph.output("plus", 1 / (x * 0.0))
    graph.output("minus", 1 / (x * -0.0))
    module = ts.compile(graph)
    assert module.get_source("graph").count("= exp(") == 1
    twice, plus, minus = module(np.float32([0, 1]))
    assert (twice[0], plus[1], minus[1]) == (2, np.inf, -np.inf)


def test_a_weight_that_two_branches_use_is_stored_once(tmp_path):
    model = parse("""
    g (float[n, 512] x, bool c) => (y) {
        y = If (c) <then_branch = a () => (p) { p = MatMul (x, w) },
                    else_branch = b () => (q) { z = Neg (x)  q = MatMul (z, w) }>
    }""")
    weight = normal(512, 512)
    model.graph.initializer.add(name="w", dims=weight.shape, data_type=1, raw_data=weight.tobytes())
    module = ts.compile(model)
    assert (
        module(floats(1, 512), np.array(True)) == -module(floats(1, 512), np.array(False))
    ).all()
    module.export_library(tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size < 1.5 * weight.nbytes


@pytest.mark.hardware
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_over_calls_with_changing_shapes():
    module = ts.compile(
        parse("""
        g (float[n, m] x, int64 trips) => (y, at) {
            y = Loop (trips, "", x) <body = b (int64 i, bool c, float[?, ?] old) => (c, new) {
                soft = Softmax (old)
                new = Concat <axis = 0> (soft, x)
            }>
            at = NonZero (y)
        }""")
    )
    random = np.random.default_rng(0)

    def resident_after(calls):
        for rows, columns, trips in random.integers(1, [20, 50, 4], (calls, 3)):
            module(floats(rows, columns), ints(trips))
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    before = resident_after(1000)
    assert resident_after(10_000) - before < 1 << 20


@pytest.mark.slow
def test_ten_thousand_nodes_compile_in_little_memory():
    result = measure(layers=1000, width=32)
    assert result["error"] < 1e-3
    assert result["largest process, MB"] < 500


@pytest.mark.slow
def test_compiling_takes_less_than_four_times_the_weights():
    result = measure(layers=6, width=4096)
    assert result["error"] < 1e-4
    assert result["largest process, MB"] < 4 * result["weights, MB"] + 500


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_workspace_of_a_large_call_is_given_back():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    graph = ts.Graph()
    graph.output("y", ts.ops.max(graph.input("x", ("n", 1)) @ normal(1, 1024), 1))
    module, x = ts.compile(graph), normal(16384, 1)
    expected, before = module(x), resident()
    for _ in range(3):
        np.testing.assert_array_equal(module(x[:9]), expected[:9])
    assert before - resident() > 60e6
    np.testing.assert_array_equal(module(x), expected)
