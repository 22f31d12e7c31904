"""The same model gives the same bytes, and the cache never gives another model's."""

import subprocess
import sys

import numpy as np
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops

BUILD = """
import sys, numpy as np, tensorsmith as ts
graph = ts.Graph()
x = graph.input("x", ("batch", 4, 8, 8))
graph.output("y", ts.ops.softmax(ts.ops.conv(x, np.ones((8, 4, 3, 3), "float32"), pads=1), 1))
ts.compile(graph).export_library(sys.argv[1])
"""


def linear(weight):
    graph = ts.Graph()
    graph.output("y", ops.matmul(graph.input("x", (2, 300)), weight))
    return graph


def test_separate_processes_and_caches_give_the_same_bytes(tmp_path, monkeypatch):
    for run in "12":
        monkeypatch.setenv("PYTHONHASHSEED", run)
        monkeypatch.setenv("TENSORSMITH_CACHE", str(tmp_path / f"cache{run}"))
        subprocess.run([sys.executable, "-c", BUILD, tmp_path / f"{run}.so"], check=True)
    assert (tmp_path / "1.so").read_bytes() == (tmp_path / "2.so").read_bytes()


def test_models_that_differ_in_one_weight():
    x, weight = normal(2, 300), normal(300, 40)
    first = ts.compile(linear(weight))
    changed = weight.copy()
    changed[299, 39] += 10
    assert_close(ts.compile(linear(changed))(x), x @ changed)
    assert_close(first(x), x @ weight)


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSMITH_CACHE", str(tmp_path))
    x, weight = normal(2, 300), normal(300, 40)
    stages = []
    for damage in (False, True, False):
        for entry in (tmp_path / "build").glob("*") if damage else ():
            data = np.fromfile(entry, np.uint8)
            data[len(data) // 2] ^= 1
            data.tofile(entry)
        stages.append(set())
        module = ts.compile(linear(weight), progress=lambda stage, *_: stages[-1].add(stage))
        assert_close(module(x), x @ weight)
    assert ["linking" in seen for seen in stages] == [True, True, False]
