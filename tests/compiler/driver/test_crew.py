"""Kernels are compiled side by side, and each only once."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import ops
from tensorsmith.compiler.driver import crew
from tensorsmith.compiler.driver.recipe import Recipe
from tensorsmith.compiler.driver.worker_process import Worker

WIDTHS = range(3, 13)


@pytest.fixture(autouse=True)
def _on_all_cores(monkeypatch):
    monkeypatch.delenv("TENSORSMITH_JOBS", raising=False)


def chain(seed=0, last=ops.relu):
    """Each layer is a kernel of its own, with two open sizes."""
    graph = ts.Graph()
    x = graph.input("x", ("batch", "rows", WIDTHS[0]))
    for width in WIDTHS[1:]:
        x = x @ normal(width - 1, width, seed=seed)
    graph.output("y", last(x))
    return graph


def library(graph, path):
    ts.compile(graph).export_library(path)
    return path.read_bytes()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return lambda name: monkeypatch.setenv("TENSORSMITH_CACHE", str(tmp_path / name))


def test_any_number_of_jobs_gives_the_same_bytes(cache, tmp_path):
    found = set()
    for jobs in (1, 3):
        cache(str(jobs))
        with (
            mock.patch.dict(os.environ, TENSORSMITH_JOBS=str(jobs)),
            mock.patch.object(Worker, "call", autospec=True, side_effect=Worker.call) as calls,
        ):
            found.add(library(chain(), tmp_path / "chain.so"))
        assert calls.called == (jobs > 1)
    assert len(found) == 1


def test_a_worker_prints_what_this_process_does():
    kernels = ts.compile(chain())._again().program.kernels[:2]
    worker = Worker()
    try:
        theirs = [crew.print_with(worker, kernel.recipe) for kernel in kernels]
    finally:
        worker.close()
    assert [crew.unpack(x).source for x in theirs] == [k.recipe.print().source for k in kernels]


def test_only_the_kernels_that_changed_are_compiled_again(cache, tmp_path):
    cache("warm")
    ts.compile(chain())
    with mock.patch.object(Recipe, "print", autospec=True, side_effect=Recipe.print) as printing:
        module, x = ts.compile(chain(seed=1)), normal(2, 5, 3)
        assert printing.call_count == 0
        warm = library(chain(last=ops.sigmoid), tmp_path / "chain.so")
        assert printing.call_count == 1
    expected = np.linalg.multi_dot([normal(n - 1, n, seed=1) for n in WIDTHS[1:]])
    assert_close(module(x), np.maximum(x @ expected, 0))
    cache("cold")
    assert library(chain(last=ops.sigmoid), tmp_path / "chain.so") == warm


def test_progress_counts_the_kernels(cache):
    cache("new")
    heard = []
    ts.compile(chain(seed=2, last=ops.tanh), progress=lambda *report: heard.append(report))
    counts = [counts for stage, *counts in heard if stage == "compiling kernels"]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == ([0, 9], [9, 9])


@pytest.mark.slow
def test_from_threads_and_from_a_script_with_no_guard(cache, tmp_path):
    cache("threads")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            library, [chain(), chain()], [tmp_path / "a.so", tmp_path / "b.so"]
        )
    cache("script")
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys, pathlib\nsys.path[:0] = {sys.path!r}\nprint('once')\n"
        "from compiler.driver.test_crew import chain, library\n"
        "library(chain(), pathlib.Path('c.so'))"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True) == "once\n"
    assert first == second == (tmp_path / "c.so").read_bytes()
