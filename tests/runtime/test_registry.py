"""Compiled code that calls functions of its Python host."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime import samples

import tensorsmith as ts
from tensorsmith.runtime import registry

X = np.float32([3, 4])


@pytest.fixture(scope="module")
def kernels():
    return samples.kernels()


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_functions", dict(registry._functions))


def test_ways_to_register():
    registry._functions.clear()  # This test's copy: other tests leave their names behind.

    @ts.register_global_func
    def plain():
        return 1

    ts.register_global_func("named")(plain)
    ts.register_global_func("plain", abs, override=True)
    assert (ts.get_global_func("named")(), ts.get_global_func("plain")(-2)) == (1, 2)
    assert ts.get_global_func("absent", allow_missing=True) is None
    with pytest.raises(KeyError, match="the global functions are named, plain"):
        ts.get_global_func("absent")
    with pytest.raises(ValueError, match="already registered"):
        ts.register_global_func("named", abs)
    with pytest.raises(TypeError, match="not callable"):
        ts.register_global_func("number", 3)


def test_a_host_function_may_call_the_module_again(kernels):
    with pytest.raises(KeyError, match=r"registered as 'sample\.scale'"):
        kernels["through_host"](X)
    ts.register_global_func("sample.scale", lambda x, y, n: kernels["add"](x, x.numpy() * n, y))
    assert_array_equal(kernels["through_host"](X), [12, 16])


@pytest.mark.parametrize("exception", [LookupError("é" * 2000), KeyboardInterrupt(), SystemExit(0)])
def test_an_exception_reaches_the_caller_as_itself(kernels, exception):
    @ts.register_global_func("sample.scale")
    def fail(*_):
        raise exception

    for argument in X, X.tolist():
        with pytest.raises(type(exception)) as caught:
            kernels["through_host"](argument)
        assert caught.value is exception
    with pytest.raises(ts.Error, match="expected float32"):
        kernels["through_host"](X.astype("int8"))
    assert not registry._in_flight


def test_tensors_are_only_lent(kernels):
    kept = []
    ts.register_global_func("sample.scale", lambda x, y, _: kept.append(y) or x.copyfrom(y))
    with pytest.raises(ValueError, match="read-only"):
        kernels["through_host"](X)
    with pytest.raises(ValueError, match="that call has returned"):
        kept[0].numpy()
