"""Shape arithmetic: what ends at import, and what the library works out from data."""

import numpy as np
import pytest
from onnx_text import agrees, assert_same, floats, ints, parse
from support import normal

import tensorsmith as ts
from tensorsmith.common import errors


def output_shapes(module):
    return [output.shape for output in module.functions["main"].outputs]


def test_the_shape_arithmetic_of_exporters_ends_at_import():
    text = """
    g (float[b, s, 6] x, float[1, 1, 1] e)
        => (float[?, ?, ?, ?] heads, float[?, ?, ?] wide, float[?] twice, float[?, ?, ?] padded)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] open = {-1},
        float[1] scale = {2},
     int64[2] pairs = {-1, 2}, int64[1] front = {-9223372036854775807}, int64[4] others = {0, 0,
         0, 0}> {
        shape = Shape (x)
        narrow = Cast <to = 6> (shape)
        lead32 = Slice (narrow, zero, two)
        lead = Cast <to = 7> (lead32)
        target = Concat <axis = 0> (lead, two, open)
        heads = Reshape (x, target)

        wish = Concat <axis = 0> (lead, open)
        keep = Equal (wish, open)
        sizes = Where (keep, one, wish)
        wide = Expand (e, sizes)

        s = Gather (shape, one)
        real = Cast <to = 1> (s)
        scaled = Mul (real, scale)
        floor = Floor (scaled)
        length = Cast <to = 7> (floor)
        twice = ConstantOfShape (length)

        flat = Concat <axis = 0> (s, one, others)
        table = Reshape (flat, pairs)
        reversed = Slice (table, open, front, zero, open)
        sides = Transpose (reversed)
        pads = Reshape (sides, open)
        padded = Pad (x, pads)
    }"""
    module = agrees(
        text, *({"x": floats(b, s, 6), "e": normal(1, 1, 1)} for b, s in [(1, 1), (2, 5)])
    )
    assert output_shapes(module) == [
        ("b", "s", 2, 3),
        ("b", "s", 1),
        ("s * 2",),
        ("b", "s", "s + 7"),
    ]
    assert "read(" not in module.get_source("graph")


def test_a_length_that_floats_from_data_decide():
    text = """
    g (float[n] durations) => (float[?] frames, bool[n, ?] mask)
        <float zero = {0}, float one = {1}, int64[1] last = {1}> {
        whole = Ceil (durations)
        total = ReduceSum <keepdims = 0> (whole)
        length = Cast <to = 7> (total)
        stop = Cast <to = 1> (length)
        frames = Range (zero, stop, one)
        column = Unsqueeze (whole, last)
        mask = Less (frames, column)
    }"""
    feeds = [[1.5, 0.2, 3], [0, 0], [40.5]]
    agrees(text, *({"durations": np.float32(feed)} for feed in feeds))


def test_shapes_from_data_keep_the_meaning_of_zero_and_minus_one():
    text = "g (float[n, m] x, int64[3] shape) => (float[?, ?, ?] y) { y = Reshape (x, shape) }"
    targets = [[2, 3, 4], [0, -1, 2], [-1, 0, 1], [1, 1, -1]]
    module = agrees(text, *({"x": floats(4, 6), "shape": ints(t)} for t in targets))
    for wrong in ([5, 1, -1], [-1, -1, 1], [2, -2, -6], [2**40, 2**40, 1], [2**62 + 6, 4, 1]):
        with pytest.raises(errors.ShapeError):
            module(floats(4, 6), ints(wrong))


def test_slices_clamp_bounds_from_data():
    text = """
    g (float[n] x, int64[1] start, int64[1] stop, int64[1] step) => (float[?] y)
        <int64[1] axes = {0}> {
        y = Slice (x, start, stop, axes, step)
    }"""
    module, end = ts.compile(parse(text)), 2**63 - 1
    for n in (0, 1, 7):
        for start in (-n, -1, 0, 2, n, end):
            for stop in (-end - 1, -9, -2, 0, 3, end):
                for step in (-end, -3, -1, 1, 2, end):
                    found = module(floats(n), *(ints([value]) for value in (start, stop, step)))
                    assert found.tolist() == floats(n)[start:stop:step].tolist()
    with pytest.raises(errors.ShapeError, match="step of a slice cannot be 0"):
        module(floats(3), ints([0]), ints([1]), ints([0]))


def test_open_sizes_broadcast_at_run_time():
    text = """
    g (float[?, ?] a, float[?, ?] b) => (float[?, ?] y) {
        c = Add (a, b)
        d = Mul (b, c)
        e = Sub (d, a)
        y = Add (e, c)
    }"""
    pairs = [((3, 20), (3, 20)), ((1, 20), (3, 1)), ((3, 1), (3, 20)), ((0, 1), (1, 4))]
    module = agrees(text, *({"a": normal(*p), "b": normal(*q, seed=1)} for p, q in pairs))
    with pytest.raises(errors.ShapeError, match="'c': cannot broadcast size 3 with size 2"):
        module(floats(3, 2), floats(2, 2))


def test_sizes_that_are_equal_only_for_some_inputs():
    text = """
    g (float[1, 1, h, 2] x, float[s] words) => (float[1, 1, ?, 2] y, float[s] z)
    <float[4] scales = {1, 1, 2, 1}, float[4] table = {1, 2, 3, 4}, int64[1] zero = {0}> {
        small = MaxPool <kernel_shape = [1, 1], strides = [2, 1]> (x)
        large = Resize (small, "", scales)
        y = Add (large, x)
        length = Shape (words)
        places = Slice (table, zero, length)
        z = Add (places, words)
    }"""
    module = agrees(
        text, *({"x": floats(1, 1, h, 2), "words": floats(s)} for h, s in [(4, 1), (1, 4)])
    )
    with pytest.raises(errors.ShapeError, match="'y': cannot broadcast size 6 with size 5"):
        module(floats(1, 1, 5, 2), floats(3))
    with pytest.raises(errors.ShapeError, match="'z': cannot broadcast size 4 with size 5"):
        module(floats(1, 1, 4, 2), floats(5))


def test_many_nonzeros_of_one_mask_are_one_and_may_be_empty():
    text = """
    g (float[n, 3] x) => (float[?] y, float total) <float zero = {0}> {
        mask = Greater (x, zero)
        a = NonZero (mask)
        b = NonZero (mask)
        at = Transpose (a)
        bt = Transpose (b)
        p = GatherND (x, at)
        minus = Neg (x)
        q = GatherND (minus, bt)
        y = Mul (p, q)
        total = ReduceSum <keepdims = 0> (y)
    }"""
    module = agrees(text, {"x": normal(5, 3)}, {"x": -floats(2, 3)}, {"x": floats(0, 3)})
    assert module.get_source("graph").count("= nonzero(") == 1


def test_sizes_from_data_cannot_overflow_or_be_negative():
    module = ts.compile(
        parse("g (int64[2] shape) => (y) { x = ConstantOfShape (shape)  y = Softmax (x) }")
    )
    assert_same([module(ints([1, 4]))], [np.full((1, 4), 0.25, "f4")])
    with pytest.raises(errors.ShapeError, match="cannot be negative, got -3"):
        module(ints([2, -3]))
    with pytest.raises(errors.ShapeError, match="too large"):
        module(ints([2**32, 2**32]))


def test_an_input_that_decides_an_axis_is_named_with_the_option_that_fixes_it():
    model = parse("""
    g (float[2, 3] x, int64[1] where) => (y) { axes = Neg (where)  y = Unsqueeze (x, axes) }""")
    with pytest.raises(
        errors.UnsupportedError, match=r"Unsqueeze 'y'.*'where'.*constants=.*--constant"
    ):
        ts.compile(model)
    assert ts.compile(model, constants={"where": 1})(floats(2, 3)).shape == (2, 3, 1)
    with pytest.raises(errors.ArgumentTypeError, match=r"'where'.*int64 cannot hold"):
        ts.compile(model, constants={"where": [0.5]})
    with pytest.raises(errors.ShapeError, match=r"'where'.*shape \(2,\), expected \(1,\)"):
        ts.compile(model, constants={"where": [0, 1]})
    with pytest.raises(KeyError, match="no input 'when'"):
        ts.compile(model, constants={"when": 1})


def test_unnamed_sizes_are_independent_and_annotations_may_be_stale():
    model = parse("""
    g (float[n] a, float[n] b, float[n] c, float[n] d) => (float[7] y) <float[1] inner> {
        inner = Concat <axis = 0> (a, b)
        y = Concat <axis = 0> (inner, c, d)
    }""")
    a, b, c, d = (x.type.tensor_type.shape.dim[0] for x in model.graph.input)
    a.dim_param, b.dim_param, c.dim_value, d.dim_value = "?", "?", -1, -1
    assert ts.compile(model)(*map(floats, (1, 2, 3, 4))).shape == (10,)


def test_empty_parts_leave_the_others_as_they_are():
    text = """
    g (float[n, 2] x, float[0, 2] past, int64 trips)
        => (float[?, 2] y, float[?, 2] all, float[?, 2] padded, float[?, ?] tiled)
        <float[0, 2] none = {}, int64[4] pads = {1, 0, 2, 0}, int64[2] repeats = {3, 2}> {
        joined = Concat <axis = 0> (none, past, x, none)
        y = Softmax <axis = 0> (joined)
        all = Loop (trips, "", none)
            <body = b (int64 i, bool c, float[?, 2] old) => (bool d, float[?, 2] new) {
                d = Identity (c)
                new = Concat <axis = 0> (old, y)
            }>
        padded = Pad (past, pads)
        tiled = Tile (past, repeats)
    }"""
    agrees(text, *({"x": normal(n, 2), "past": floats(0, 2), "trips": ints(n - 1)} for n in (1, 3)))
