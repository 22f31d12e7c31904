import pytest
from runtime.samples import small_network

import tensorsmith as ts
from tensorsmith import te


@pytest.fixture(scope="session")
def arithmetic():
    """`both(a, b, total, difference)` over matrices of any size, with rows in parallel."""
    shape = (te.var("n"), te.var("m"))
    a, b = (te.placeholder(shape, name=name) for name in "ab")
    total = te.compute(shape, lambda i, j: a[i, j] + b[i, j], name="total")
    difference = te.compute(shape, lambda i, j: a[i, j] - b[i, j], name="difference")
    schedule = te.create_schedule([total.op, difference.op])
    schedule[total].parallel(total.op.axis[0])
    return ts.build(schedule, [a, b, total, difference], name="both")


@pytest.fixture(scope="session")
def arithmetic_path(arithmetic, tmp_path_factory):
    path = tmp_path_factory.mktemp("arithmetic") / "arithmetic.so"
    arithmetic.export_library(path)
    return path


@pytest.fixture(scope="session")
def network():
    return ts.compile(small_network())


@pytest.fixture(scope="session")
def three_files(network, tmp_path_factory):
    """A folder with model.so, and with graph.so, graph.json and graph.params."""
    folder = tmp_path_factory.mktemp("three_files")
    network.export_library(folder / "model.so")
    network.export_library(
        folder / "graph.so", params=folder / "graph.params", graph=folder / "graph.json"
    )
    return folder
