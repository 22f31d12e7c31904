"""TVM's own clients, which know nothing of tensorsmith."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime.samples import IMAGE
from support import normal

import tensorsmith as ts

X = np.float32([3, 4])


@pytest.fixture(params=["tvm_ffi", "tvm.runtime"])
def load(request, samples):
    client = pytest.importorskip(request.param)
    return lambda name: client.load_module(str(samples / name))


def logits_from(main):
    logits, features = np.empty((1, 5), "float32"), np.empty((1, 36), "float32")
    main(IMAGE, logits, features)
    return logits.tobytes()


def test_kernels_and_their_errors(load):
    module, total = load("kernels.so"), np.empty_like(X)
    with pytest.raises(TypeError, match="input 'b' has dtype float64, expected float32"):
        module["add"](X, X.astype("float64"), total)
    with pytest.raises(ValueError, match=r"output 'c' has shape \(1,\), expected \(2,\)"):
        module["add"](X, X, total[:1])
    with pytest.raises(TypeError, match="takes 3 arguments"):
        module["add"](X)
    module["add"](X, X[::-1], total)
    assert_array_equal(total, [7, 7])
    assert module.get_function_metadata("outer")["outputs"][0]["shape"] == ["n", "n"]
    assert len(json.loads(module["tensorsmith_describe"]())["functions"]) == 3


def test_a_model(load, samples):
    expected = (samples / "logits.bin").read_bytes()
    assert logits_from(load("model.so")["main"]) == expected
    apart = load("apart.so")
    with pytest.raises(ValueError, match="has layout"):
        apart["tensorsmith_load_params"]((samples / "graph.params").read_bytes())
    apart["tensorsmith_load_params"]((samples / "apart.params").read_bytes())
    assert logits_from(apart["main"]) == expected


def test_compiled_code_finds_functions_in_tvms_registry(samples):
    tvm_ffi = pytest.importorskip("tvm_ffi")
    function, result = tvm_ffi.load_module(str(samples / "kernels.so"))["through_host"], X * 0
    with pytest.raises(KeyError, match=r"sample\.scale"):
        function(X, result)

    @tvm_ffi.register_global_func("sample.scale")
    def scale(x, y, factor):
        if not (x := np.from_dlpack(x)).any():
            raise ValueError("nothing to scale")
        np.from_dlpack(y)[...] = x * factor
        return "a result that must be released"

    try:
        function(X, result)
        with pytest.raises(ValueError, match="nothing to scale"):
            function(X * 0, result)
    finally:
        tvm_ffi.remove_global_func("sample.scale")
    assert_array_equal(result, [9, 12])


def test_tvms_tensors(samples):
    runtime = pytest.importorskip("tvm.runtime")
    x, total = runtime.tensor(X), runtime.empty((2,), "float32")
    runtime.load_module(str(samples / "kernels.so"))["add"](x, x, total)
    ts.load_module(samples / "kernels.so")["add"](x, total, total)
    assert_array_equal(ts.from_dlpack(total).numpy(), [9, 12])


def test_params_go_both_ways(samples):
    runtime = pytest.importorskip("tvm.runtime")
    params = {"w": normal(2, 3), "h": normal(4, dtype="float16"), "empty": normal(0, 2)}
    params |= {"scalar": np.array(7), "flags": np.array([True, False])}
    theirs = runtime.load_param_dict(ts.save_param_dict(params))
    ours = ts.load_param_dict(runtime.save_param_dict(params))
    for name, array in params.items():
        assert_array_equal(theirs[name].numpy(), array, strict=True)
        assert_array_equal(ours[name].numpy(), array, strict=True)
    # TVM writes the tensors back in an order of its own.
    saved = runtime.save_param_dict(
        runtime.load_param_dict((samples / "apart.params").read_bytes())
    )
    module = ts.load_module(samples / "apart.so")
    module.load_params(saved)
    assert logits_from(module) == (samples / "logits.bin").read_bytes()
