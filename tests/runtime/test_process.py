"""Modules in a Python process: shared by threads, inherited by fork, and dropped."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import normal

import tensorsmith as ts

A = normal(64, 64)


def test_eight_threads_get_the_serial_results(arithmetic_path):
    module = ts.load_module(arithmetic_path, threads=2)

    def is_right(seed):
        b = normal(64, 64, seed=seed)
        return all(np.array_equal(module(A, b.T), [A + b.T, A - b.T]) for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_can_call(arithmetic_path):
    module = ts.load_module(arithmetic_path, threads=2)
    module(A, A)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(not np.array_equal(module(A, A)[0], A + A))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_dropping_a_module_unloads_it(three_files):
    def traces():
        with open("/proc/self/maps") as maps:
            mappings = maps.read().count(str(three_files / "model.so"))
        return mappings, len(os.listdir("/proc/self/fd"))

    gc.collect()
    before = traces()
    module = ts.load_module(three_files / "model.so", threads=2)
    logits = module(normal(1, 3, 8, 8))[0]
    kept = logits.copy()
    assert traces() > before
    del module
    assert traces() == before
    assert_array_equal(logits, kept)
