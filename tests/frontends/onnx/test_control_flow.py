import numpy as np
import pytest
from onnx_text import agrees, assert_same, floats, ints, parse
from support import normal

import tensorsmith as ts
from tensorsmith.common import errors

YES, NO = np.array(True), np.array(False)


def test_a_loop_carries_collects_and_may_make_no_trip():
    module = ts.compile(
        parse("""
        g (int64 trips, float[1] v) => (last, all) <float[1] k = {1}, bool go = {1}> {
            last, all = Loop (trips, go, v)
                <body = b (int64 i, bool c, float[1] old) => (c, new, seen) {
                new = Add (old, k)
                seen = Identity (old)
            }>
        }""")
    )
    assert_same(module(ints(3), floats(1)), [floats(1) + 3, floats(3, 1)])
    assert_same(module(ints(0), floats(1)), [floats(1), floats(0, 1)])
    assert_same(module(ints(-2), floats(1)), [floats(1), floats(0, 1)])
    assert_same(module(ints(5000), floats(1)), [floats(1) + 5000, floats(5000, 1)])


def test_a_loop_grows_what_it_carries_until_data_says_stop():
    text = """
    g (float[n, 2] x, float limit, bool go) => (float[?, 2] grown, float[?] sums) {
        grown, sums = Loop ("", go, x)
            <body = b (int64 i, bool c, float[?, 2] old)
                => (bool again, float[?, 2] new, float total) {
            new = Concat <axis = 0> (old, x, old)
            total = ReduceSum <keepdims = 0> (new)
            again = Less (total, limit)
        }>
    }"""
    feeds = [(2, 1000, YES), (1, 0, YES), (3, 1e5, YES), (3, 10, NO)]
    agrees(text, *({"x": floats(n, 2), "limit": np.array(m, "f4"), "go": c} for n, m, c in feeds))


def test_carried_values_may_swap_places_and_sizes():
    text = """
    g (int64 trips, float[n] a, float[m] b) => (float[?] p, float[?] q) {
        p, q = Loop (trips, "", a, b)
            <body = b (int64 i, bool c, float[?] u, float[?] v)
                => (bool d, float[?] s, float[?] t) {
            d = Identity (c)
            s = Identity (v)
            t = Neg (u)
        }>
    }"""
    agrees(text, *({"trips": ints(n), "a": floats(2), "b": floats(300)} for n in range(4)))


def test_loops_and_branches_nest_and_see_all_outer_values():
    text = """
    g (float[n, 3] x) => (float[3] y, float[?, 3] rows)
        <float[3] zeros = {0, 0, 0}, int64 two = {2}, int64 zero = {0}> {
        shape = Shape (x)
        n = Gather (shape, zero)
        y, rows = Loop (n, "", zeros)
            <body = outer (int64 i, bool c, float[3] sum)
                => (bool c1, float[3] next, float[3] row) {
            c1 = Identity (c)
            row = Gather (x, i)
            next = Loop (i, "", sum)
                <body = inner (int64 j, bool d, float[3] s) => (bool d1, float[3] t) {
                d1 = Identity (d)
                rest = Mod (j, two)
                even = Equal (rest, zero)
                t = If (even) <
                    then_branch = a () => (float[3] p) { p = Add (s, row) },
                    else_branch = b () => (float[3] q) { other = Gather (x, j)  q = Sub (s, other) }
                >
            }>
        }>
    }"""
    agrees(text, {"x": normal(5, 3)}, {"x": normal(1, 3)}, {"x": normal(8, 3)})


def test_stacked_results_must_keep_their_size():
    module = ts.compile(
        parse("""
        g (int64 trips, float[n] x) => (all) <float zero = {0}> {
            all = Loop (trips, "") <body = b (int64 i, bool c) => (c, where) {
                bound = Cast <to = 1> (i)
                above = Greater (x, bound)
                where = NonZero (above)
            }>
        }""")
    )
    assert module(ints(3), np.float32([9, 0, 9])).tolist() == [[[0, 2]]] * 3
    with pytest.raises(errors.ShapeError, match="cannot stack results of size 2 and of size 1"):
        module(ints(3), np.float32([9, 0, 1]))


def test_branches_differ_in_size_and_hold_weights_and_convolutions():
    text = """
    g (float[1, 2, h, w] x, bool c) => (float[1, ?, ?, ?] y) <float[2, 2, 1, 1] k = {1, 2, 3, 4}> {
        before = Conv (x, k)
        z = If (c) <
            then_branch = a () => (float[1, 2, ?, ?] p) {
                own = Constant <value = float[2, 2, 1, 1] {4, 3, 2, -1}> ()
                p = Conv <strides = [2, 2]> (before, own)
            },
            else_branch = b () => (float[1, 4, ?, ?] q) { q = Concat <axis = 1> (before, x) }
        >
        y = Relu (z)
    }"""
    agrees(text, *({"x": normal(1, 2, 5, n), "c": c} for n in (4, 9) for c in (YES, NO)))


SQUEEZE_IF_ONE = """
    <int64[1] one = {1}, int64[1] last = {-1}> {
    size = Shape <start = 1, end = 2> (x)
    is_one = Equal (size, one)
    z = If (is_one) <
        then_branch = a () => (p) { p = Squeeze (x, one) },
        else_branch = b () => (q) { q = Identity (x) }
    >
"""


def test_what_follows_branches_of_different_rank_is_compiled_for_each():
    rest = "s = Softmax <axis = 1> (z)  flat = Reshape (s, last)  y = Tanh (flat) }"
    module = ts.compile(parse("g (float[2, n, 3] x) => (y)" + SQUEEZE_IF_ONE + rest))
    for n in (1, 4):
        x = normal(2, n, 3)
        z = np.exp(x[:, 0] if n == 1 else x)
        assert_same([module(x)], [np.tanh(z / z.sum(1, keepdims=True)).ravel()])
    assert module.get_source("graph").count("= tanh(") == 1


def test_an_ill_typed_branch_is_an_error_only_when_taken():
    text = "g (float[2, n, 3] x, float[3, 2] w) => (y)" + SQUEEZE_IF_ONE + "y = Gemm (z, w) }"
    module = ts.compile(parse(text))
    assert_same([module(floats(2, 1, 3), floats(3, 2))], [floats(2, 3) @ floats(3, 2)])
    with pytest.raises(errors.ShapeError, match=r"If 'z'.*cannot run: Gemm 'y'.*expected 2 axes"):
        module(floats(2, 2, 3), floats(3, 2))


def test_the_declared_rank_of_an_output_picks_a_branch():
    text = "g (float[2, n, 3] x) => (%s y)" + SQUEEZE_IF_ONE + "y = Neg (z) }"
    module = ts.compile(parse(text % "float[2, 3]"))
    assert_same([module(floats(2, 1, 3))], [-floats(2, 3)])
    with pytest.raises(errors.ShapeError, match="ranks that are declared"):
        module(floats(2, 2, 3))
    with pytest.raises(errors.UnsupportedError, match=r"If 'z'.*different ranks.*shapes="):
        ts.compile(parse(text % ""))
    pinned = ts.compile(parse(text % ""), shapes={"x": (2, 5, 3)})
    assert pinned.functions["main"].outputs[0].shape == (2, 5, 3)
    assert "branch" not in pinned.get_source("graph")


def test_squeeze_without_axes_follows_the_sizes_of_each_call():
    text = """
    g (float[n, 1, m] x) => (int64[1] rank, float[?] y) <int64[1] flat = {-1}> {
        z = Squeeze (x)
        shape = Shape (z)
        rank = Shape (shape)
        y = Reshape (z, flat)
    }"""
    agrees(text, *({"x": floats(n, 1, m)} for n in (1, 2) for m in (1, 3)))


def test_scan_follows_axes_and_directions():
    text = """
    g (float[2] start, float[2, n] x, float[n, 2] z)
        => (float[2] last, float[2, n] a, float[n, 2] b) {
        last, a, b = Scan (start, x, z) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = b (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] u, float[2] v) {
                u = Mul (s, p)
                t = Add (u, q)
                v = Neg (t)
            }>
    }"""
    agrees(text, *({"start": normal(2), "x": normal(2, n), "z": normal(n, 2)} for n in (1, 6)))


def test_sequences_resolve_at_import_even_through_a_loop():
    text = """
    g (float[3, n] x) => (float[?, n] y, float[n] second) <int64 three = {3}, int64 one = {1}> {
        rows = SplitToSequence <keepdims = 0> (x)
        none = SequenceEmpty ()
        all = Loop (three, "", none)
            <body = b (int64 i, bool c, seq(float[n]) old) => (bool d, seq(float[n]) new) {
            d = Identity (c)
            row = SequenceAt (rows, i)
            twice = Add (row, row)
            new = SequenceInsert (old, twice)
        }>
        fewer = SequenceErase (all, one)
        second = SequenceAt (fewer, one)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (fewer)
    }"""
    agrees(text, {"x": floats(3, 2)}, {"x": floats(3, 5)})


def test_local_functions_take_attributes_and_call_each_other():
    text = """
    g (float[n] x) => (float[n] y, float[n] z) {
        y = local.twice <slope = 0.5> (x)
        z = local.leak (x)
    }
    <domain: "local", opset_import: ["": 19, "local": 1]>
    twice <slope> (x) => (y) {
        z = local.leak <a: float = @slope> (x)
        y = local.leak <a: float = @slope> (z)
    }
    <domain: "local", opset_import: ["": 19]>
    leak <a: float = 0.125> (x) => (y) { y = LeakyRelu <alpha: float = @a> (x) }
    """
    y, z = ts.compile(parse(text))(np.float32([-8, 8]))
    assert (y.tolist(), z.tolist()) == ([-2, 8], [-1, 8])


def test_a_cache_that_is_not_used_may_have_any_batch():
    module = ts.compile(
        parse("""merged (float[batch, new] x, float[batch, old] past, bool cached) => (y) {
            y = If (cached) <
                then_branch = later () => (a) { a = Concat <axis = 1> (past, x) },
                else_branch = first () => (b) { b = Neg (x) }
            >
        }""")
    )
    x, yes = floats(3, 2), np.array(True)
    for batch in (0, 1, 3):
        np.testing.assert_array_equal(module(x, floats(batch, 1), ~yes), -x)
    np.testing.assert_array_equal(module(x, x, yes), np.hstack([x, x]))
    np.testing.assert_array_equal(module(x, floats(0, 0), yes), x)
    with pytest.raises(ts.Error, match="axis 0 of input 'past': got 1, expected 3"):
        module(x, floats(1, 1), yes)
