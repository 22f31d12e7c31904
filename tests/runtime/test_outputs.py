import numpy as np
import pytest

import tensorsmith as ts
from tensorsmith import te


@pytest.fixture(scope="module")
def addone():
    a = te.placeholder((te.var("n"),), name="a")
    b = te.compute(a.shape, lambda i: a[i] + 1, name="b")
    return ts.build(te.create_schedule(b.op), [a, b])


def test_a_dropped_output_is_used_again(addone):
    x = np.zeros(100_000, np.float32)
    address = addone(x).ctypes.data
    decoy = np.empty_like(x)
    assert addone(x[:-7]).ctypes.data == address != decoy.ctypes.data


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y[5:].T, memoryview, np.from_dlpack])
def test_an_output_stays_whole_while_anything_refers_to_it(addone, keep):
    x = np.zeros(100_000, np.float32)
    kept = keep(addone(x))
    for _ in range(3):
        assert (addone(x + 1) == 2).all()
    assert (np.asarray(kept) == 1).all()
