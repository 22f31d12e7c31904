"""Calls from Python: every kind of argument is right or refused, on either route."""

import gc
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from support import normal

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.runtime import abi

A, B = normal(5, 6), normal(5, 6, seed=1)


class Foreign:
    """Speaks only DLPack, and so takes the general route."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def unaligned():
    return np.zeros(4 * 30 + 1, "uint8")[1:].view("float32").reshape(5, 6)


LAYOUTS = {
    "dense": lambda: np.zeros((5, 6), "float32"),
    "offset": lambda: np.zeros(31, "float32")[1:].reshape(5, 6),
    "unaligned": unaligned,
    "transposed": lambda: np.zeros((6, 5), "float32").T,
    "stepped": lambda: np.zeros((10, 19), "float32")[::2, 1::3],
    "reversed": lambda: np.zeros((5, 6), "float32")[::-1, ::-1],
}


@pytest.mark.parametrize("wrap", [np.asarray, Foreign, ts.from_dlpack])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(arithmetic, layout, wrap):
    a, b, total, difference = (LAYOUTS[layout]() for _ in range(4))
    a[...], b[...] = A, B
    assert arithmetic(*map(wrap, (a, b, total, difference))) is None
    assert_array_equal([total, difference], [A + B, A - B])
    assert_array_equal(arithmetic(wrap(a), wrap(b)), [A + B, A - B])


def test_odd_inputs(arithmetic):
    record = np.zeros((5, 6), [("flag", "u1"), ("value", "f4")])
    record["value"] = A
    row = np.broadcast_to(B[0], (5, 6))
    for a in A.astype(">f4"), record["value"], A.tolist():
        assert_array_equal(arithmetic(a, row)[0], A + row)
    assert arithmetic(A[:0], B[:0])[0].shape == (0, 6)


@pytest.mark.parametrize("shift", [0, 1, 7])
def test_output_may_overlap_an_input(arithmetic, shift):
    memory = normal(40)
    a, total = memory[:30].reshape(5, 6), memory[shift : shift + 30].reshape(5, 6)
    before, difference = a.copy(), np.empty_like(A)
    arithmetic(a, B, total, difference)
    assert_array_equal([total, difference], [before + B, before - B])


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_outputs_that_cannot_be_right_are_refused(arithmetic, wrap):
    spare, wide, frozen = np.zeros_like(A), np.zeros((5, 12), "float32"), np.zeros_like(A)
    frozen.flags.writeable = False
    cases = [
        ("read-only", frozen, spare),
        ("overlap", spare, spare),
        ("overlap", wide[:, ::2], wide[:, ::2]),
        ("share memory", as_strided(wide, (5, 6), (0, 4)), spare),
        ("share memory", as_strided(wide, (5, 6), (8, 4)), spare),
    ]
    for reason, total, difference in cases:
        with pytest.raises(ValueError, match=reason):
            arithmetic(A, B, wrap(total), wrap(difference))
    assert not frozen.any()


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((A,), TypeError, "takes 2 inputs, alone or with 2 outputs, got 1"),
        ((A, B.astype("float64")), TypeError, "input 'b' has dtype float64, expected float32"),
        ((A, B.astype("complex64")), TypeError, "complex64, expected float32"),
        ((A, B.astype(object)), TypeError, "object, expected float32"),
        ((A, B[0]), ValueError, r"input 'b' has shape \(6,\), expected \(n, m\)"),
        ((A, B[:4]), ValueError, "input 'b' has size 4 along axis 0, expected n = 5"),
        ((A, "text"), TypeError, "input 'b' must be an array of float32, got str"),
        ((A, B, A.copy(), A[:2].copy()), ValueError, r"shape \(2, 6\), expected \(5, 6\)"),
        ((A, B, A.copy(), None), TypeError, "output 'difference' must be an array"),
    ],
)
def test_wrong_arguments(arithmetic, arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        arithmetic(*arguments)
    assert isinstance(caught.value, ts.Error)
    assert_array_equal(arithmetic(A, B)[0], A + B)


def test_run_by_name(arithmetic):
    results = arithmetic.run({"b": B, "a": A})
    assert list(results) == ["total", "difference"]
    assert_array_equal(results["difference"], A - B)
    assert arithmetic.entry_name == "both"
    expected = r"the inputs are a: float32\[n, m\], b"
    for inputs in {"a": A}, {"a": A, "c": B}, {"a": A, "b": B, "c": B}, [A, B]:
        with pytest.raises(ts.Error, match=expected):
            arithmetic.run(inputs)
    with pytest.raises(KeyError, match="the functions are both"):
        arithmetic["other"]


def test_every_dtype():
    inputs = [te.placeholder((3,), dtype=name, name=f"x_{name}") for name in abi.DTYPES]
    outputs = [_reversed(x) for x in inputs]
    module = ts.build(te.create_schedule([y.op for y in outputs]), [*inputs, *outputs])
    arrays = [np.array([0, 1, 1]).astype(abi.numpy_dtype(name)) for name in abi.DTYPES]
    for wrap in np.asarray, ts.tensor, lambda array: Foreign(ts.tensor(array)):
        for array, result in zip(arrays, module(*map(wrap, arrays)), strict=True):
            assert result.dtype == array.dtype
            assert result.tobytes() == array[::-1].tobytes()
    assert arrays[abi.DTYPES.index("bfloat16")].dtype == ml_dtypes.bfloat16


def _reversed(x):
    return te.compute((3,), lambda i: x[2 - i], name=f"reversed_{x.name}")


def test_scalars_on_both_routes():
    scale, offset = te.var("scale", "float32"), te.var("offset", "uint8")
    x = te.placeholder((2,), name="x")
    y = te.compute((2,), lambda i: x[i] * scale + offset.astype("float32"), name="y")
    module = ts.build(te.create_schedule(y.op), [x, y, scale, offset])
    x = np.float32([1, 2])
    for numbers in (2.0, 3), (2, 3), (np.float32(2), np.uint8(3)):
        assert_array_equal(module(x, *numbers), [5, 7])
    assert module.time_evaluator("main")(x, 2.0, 3).mean > 0
    for offset in -1, 256, 2**70:
        with pytest.raises(ValueError, match="does not fit in uint8"):
            module(x, 1.0, offset)
    with pytest.raises(TypeError, match="must be a scalar of type uint8"):
        module(x, 1.0, 0.5)


def test_numpy_calls_avoid_the_general_route(arithmetic, monkeypatch):
    monkeypatch.delattr(ts.Function, "_call")
    assert_array_equal(arithmetic(A, ts.tensor(B))[0], A + B)
    assert_array_equal(arithmetic.run({"a": A.T, "b": B.T})["total"], (A + B).T)


def test_calls_keep_no_references(arithmetic):
    a, out = A.copy(), np.empty_like(A)
    before = sys.getrefcount(a), sys.getrefcount(out)
    for arguments in [(a, a), (a, a, out, out), (a, a.astype(">f4")), (a, out[0])] * 10:
        try:
            results = arithmetic(*arguments)
        except ts.Error:
            continue
    del arguments
    gc.collect()
    assert (sys.getrefcount(a), sys.getrefcount(out)) == before
    total, _ = results
    del results
    assert sys.getrefcount(total) == 2


def test_a_function_outlives_its_module(arithmetic_path):
    both = ts.load_module(arithmetic_path)["both"]
    gc.collect()
    assert_array_equal(both(A, B)[1], A - B)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_calls_release_the_gil(arithmetic, wrap):
    """With a switch interval this long, the other thread runs only if a call lets go."""
    arguments = [wrap(np.zeros((300, 300), "float32")) for _ in range(4)]
    arithmetic(*arguments)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(arithmetic(*arguments) or ran for _ in range(20_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_time_evaluator(arithmetic):
    timer = arithmetic.time_evaluator("both", ts.cpu(), number=2, repeat=3, min_repeat_ms=1)
    total = np.zeros_like(A)
    timings = timer(ts.tensor(A), B, total, np.zeros_like(A))
    assert len(timings.results) == 3
    assert 0 < timings.min <= timings.median <= timings.max
    assert_array_equal(total, A + B)
    with pytest.raises(TypeError, match="expected float32"):
        timer(A, B.astype("int8"))
    with pytest.raises(ValueError, match="number must be a positive integer"):
        arithmetic.time_evaluator("both", ts.cpu(), number=0)
