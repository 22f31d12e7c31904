"""The expressions of `te`, compiled, against NumPy."""

import math
import operator
from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.compiler.ir.stmt import For
from tensorsmith.compiler.ir.traverse import rewrite_stmt
from tensorsmith.compiler.lang.evaluate import evaluate


def run(outputs, inputs, schedule=te.auto_schedule):
    """The values of `outputs`, given an array or a number for each of `inputs`."""
    module = ts.build(schedule(outputs), [*inputs, *outputs])
    results = [np.empty(tensor.shape, tensor.dtype.numpy) for tensor in outputs]
    module["main"](*inputs.values(), *results)
    return results


def elementwise(functions, *arrays):
    """The compiled and the evaluated value of each of `functions`."""
    inputs = {te.placeholder(array.shape, array.dtype): array for array in arrays}
    outputs = te.compute(arrays[0].shape, lambda i: [f(*(x[i] for x in inputs)) for f in functions])
    return zip(run(outputs, inputs), evaluate(outputs, inputs), strict=True)


def test_math_functions():
    same = (
        "abs ceil cos cosh exp exp2 expm1 floor log log10 log1p log2 sin sinh sqrt tan tanh trunc"
    )
    references = {getattr(te, name): getattr(np, name) for name in same.split()}
    for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh"):
        references[getattr(te, f"a{name}")] = getattr(np, f"arc{name}")
    references |= {
        te.erf: np.vectorize(math.erf),
        te.round: np.rint,
        te.rsqrt: lambda x: 1 / np.sqrt(x),
        te.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
        te.isnan: np.isnan,
        te.isinf: np.isinf,
        te.isfinite: np.isfinite,
        lambda x: te.atan2(x, 2): lambda x: np.arctan2(x, 2),
        lambda x: te.power(1.5, x): lambda x: 1.5**x,
        lambda x: te.max(x, 0.5): lambda x: np.maximum(x, 0.5),
    }
    x = np.array([-np.inf, -2.5, -1, -0.3, 0, 0.25, 0.5, 1, 1.5, 8, np.inf, np.nan], "float32")
    for results, reference in zip(elementwise(references, x), references.values(), strict=True):
        with np.errstate(all="ignore"):
            expected = reference(x.astype("float64"))
        for result in results:
            np.testing.assert_allclose(result, expected, rtol=2e-6, err_msg=str(reference))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_integer_operations(dtype):
    info = np.iinfo(dtype)
    a = np.array([info.min, info.max, 0, 1, 7, 100, info.max - 5, info.min + 3, 13], dtype)
    b = np.array([1, 3, 5, 7, 2, 4, 6, 3, 1], dtype)
    names = ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift", "lt"]
    references = {getattr(operator, name): getattr(operator, name) for name in names}
    references |= {
        te.truncmod: np.fmod,
        te.truncdiv: lambda a, b: (a - np.fmod(a, b)) // b,
        lambda a, _: ~a: lambda a, _: ~a,
        lambda a, _: te.floor(a): lambda a, _: a,
        lambda a, _: a.astype("int16"): lambda a, _: a.astype("int16"),
        lambda a, _: te.popcount(a): lambda a, _: [(int(x) % 2**info.bits).bit_count() for x in a],
    }
    for results, reference in zip(elementwise(references, a, b), references.values(), strict=True):
        for result in results:
            np.testing.assert_array_equal(result, reference(a, b), err_msg=str(reference))


def test_limits_and_bits():
    assert te.min_value("float32").value == np.finfo("float32").min
    assert te.max_value("float16").value == 65504
    assert te.max_value("uint64").value == 2**64 - 1
    x = normal(11)
    ((bits, _),) = elementwise([lambda x: te.reinterpret("uint32", x)], x)
    np.testing.assert_array_equal(bits, x.view("uint32"))


def test_scalar_arguments():
    X, shift = te.placeholder((9,), name="X"), te.var("shift")
    scale, half, flag = te.var("scale", "float32"), te.var("h", "float16"), te.var("flag", "bool")
    Y = te.compute((4,), lambda i: te.if_then_else(flag, X[i + shift] * scale + half, 0))
    x = normal(9)
    (y,) = run([Y], {X: x, shift: 5, scale: 2.5, half: 0.25, flag: True})
    assert_close(y, x[5:] * 2.5 + 0.25)
    with pytest.raises(IndexError, match="index 9 is out of range for axis 0 of X"):
        run([Y], {X: x, shift: 6, scale: 2.5, half: 0.25, flag: True})


def test_a_size_of_32_bits_as_in_tvm():
    n = te.var("n", dtype="int32")
    A = te.placeholder((n,), name="A")
    B = te.compute(A.shape, lambda *i: A(*i) + 1, name="B")
    s = te.create_schedule(B.op)
    s[B].vectorize(s[B].split(B.op.axis[0], factor=8)[1])
    assert "vectorized(8)" in str(ts.lower(s, [A, B], simple_mode=True))
    a, b = normal(21), np.empty(21, "float32")
    ts.build(s, [A, B], "llvm", name="addone")["addone"](a, b)
    np.testing.assert_array_equal(b, a + 1)


def test_argmax_as_in_tvm():
    def combine(x, y):
        return te.if_then_else(x[1] >= y[1], x[0], y[0]), te.max(x[1], y[1])

    argmax = te.comm_reducer(combine, lambda a, b: (te.const(-1, a), te.min_value(b)), "argmax")
    A, k = te.placeholder((5, 33), name="A"), te.reduce_axis((0, 33), "k")
    a = normal(5, 33)
    where, best = run(te.compute((5,), lambda i: argmax((k.var, A[i, k]), axis=k)), {A: a})
    np.testing.assert_array_equal(where, a.argmax(1))
    np.testing.assert_array_equal(best, a.max(1))


def test_bad_indices_and_divisors_fail_the_call_even_in_threads_and_vectors():
    table, at = te.placeholder((5,), "int32", "table"), te.placeholder((64,), "int64", "at")
    Y = te.compute((64,), lambda i: 100 // table[at[i]])
    s = te.create_schedule(Y.op)
    outer, inner = s[Y].split(Y.op.axis[0], factor=8)
    s[Y].parallel(outer)
    s[Y].vectorize(inner)
    divide = ts.build(s, [table, at, Y])["main"]
    values, y = np.arange(-4, 1, dtype="int32"), np.empty(64, "int32")
    indices = np.arange(64) % 4
    for last, error in [
        (4, ZeroDivisionError),
        (5, IndexError),
        (-1, IndexError),
        (2**62, IndexError),
    ]:
        with pytest.raises(error):
            divide(values, np.r_[indices[:-1], last], y)
    divide(values, indices, y)
    np.testing.assert_array_equal(y, 100 // values[indices])


def test_a_debug_build_catches_what_a_faulty_compiler_would_overrun():
    A = te.placeholder((3, 4), name="A")
    B = te.compute((3, 4), lambda i, j: A[i, j], name="B")
    function = ts.lower(te.create_schedule(B.op), [A, B])

    def one_too_many(stmt):
        return replace(stmt, extent=stmt.extent + 1) if isinstance(stmt, For) else stmt

    faulty = replace(function, body=rewrite_stmt(function.body, one_too_many))
    with pytest.raises(IndexError, match=r"A\[0, 4\] is out of range for the sizes \[3, 4\]"):
        ts.build(faulty, debug=True)["main"](normal(3, 4), np.empty((3, 4), "float32"))


def test_an_intermediate_whose_size_overflows_is_an_error():
    n = te.var("n")
    huge = te.compute((n, n), lambda i, j: i + j)
    corner = te.compute((), lambda: huge[n - 1, n - 1])
    with pytest.raises(MemoryError):
        run([corner], {n: 2**31 - 1}, te.create_schedule)
    with pytest.raises(ValueError, match="must fit 32 bits"):
        run([corner], {n: 2**32}, te.create_schedule)


def test_a_condition_protects_a_division_in_all_lanes():
    Y = te.compute((16,), lambda i: te.if_then_else(i > 3, 100 // (i - 3), -1))
    Z = te.compute((64,), lambda i: te.if_then_else(i % 8 != 0, 100 % (i % 8), -1))
    y, z = run([Y, Z], {})
    assert y.tolist() == [100 // (i - 3) if i > 3 else -1 for i in range(16)]
    assert z.tolist() == [100 % (i % 8) if i % 8 else -1 for i in range(64)]


def test_extern_calls_a_function_of_the_host():
    @ts.register_global_func("test_te.sort")
    def sort(x, values, order, how, offset):
        if not np.isfinite(x).all():
            raise KeyError("not finite")
        values.copyfrom(np.sort(x, kind=how) + np.float32(offset))
        order.copyfrom(np.argsort(x, kind=how))

    n = te.var("n")
    A = te.placeholder((2, n), name="A")
    negated = te.compute(A.shape, lambda i, j: -A[i, j])
    values, order = te.extern(
        [A.shape, A.shape],
        [negated],
        lambda ins, outs: te.call_packed("test_te.sort", *ins, *outs, "stable", 0.5),
        dtype=["float32", "int64"],
    )
    B = te.compute(A.shape, lambda i, j: values[i, j] + A[i, order[i, j]])
    function = ts.build(te.auto_schedule(B), [A, B])["main"]
    b = np.empty((2, 7), "float32")
    function(normal(2, 7), b)
    assert_close(b, np.full((2, 7), 0.5))
    with pytest.raises(KeyError, match="not finite"):
        function(np.full((2, 7), np.inf, "float32"), b)
