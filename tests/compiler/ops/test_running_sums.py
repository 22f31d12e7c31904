"""Sums in explicit loops, on flat data, whose roundings all go the same way."""

import numpy as np
import pytest

import tensorsmith as ts
from tensorsmith.compiler.ops import indexing, scans
from tensorsmith.compiler.ops.resize import Interpolation, resize

COUNT = 1_000_000


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-3)])
def test_long_sums_do_not_drift(dtype, tolerance):
    graph, value = ts.Graph(), np.array(0.0125, dtype)
    x, places = graph.input("x", ["n"], dtype), graph.input("places", ["n"], "int64")
    graph.output("running", scans.cumsum(x, 0))
    for reduction in ("add", "mean"):
        graph.output(reduction, indexing.scatter_elements(value[None], places, x, 0, reduction))
    graph.output("resized", resize(x, [1], Interpolation("linear", antialias=True)))
    results = ts.compile(graph)(np.full(COUNT, value), np.zeros(COUNT, np.int64))
    counts = np.arange(1, COUNT + 1), COUNT + 1, 1, 1
    for actual, count in zip(results, counts, strict=True):
        np.testing.assert_allclose(actual, count * float(value), rtol=tolerance)
