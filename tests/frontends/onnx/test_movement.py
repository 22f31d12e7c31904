"""The operators that move data, against ONNX Runtime and against stored values."""

import numpy as np
import pytest
from onnx_cases import Case, Const, Open, compare_cases, run_cases
from onnx_text import floats, ints, parse
from support import normal

import tensorsmith as ts

END = 2**63 - 1


def const(*values):
    return Const(values, "int64")


def matrices(*shapes):
    return Open([normal(*shape) for shape in shapes])


def test_values_that_others_have_got_wrong():
    ((gathered, backward, empty, added),) = run_cases(
        Case("Gather", floats(5) + 1, ints([-1, -3, 0])),
        Case("Slice", floats(10), const(9), const(0), const(0), const(-3)),
        Case("Slice", floats(10), const(0), const(5), const(0), const(-1)),
        Case("Add", np.zeros((5, 2), "f4"), floats(2)),
    )
    assert (gathered.tolist(), backward.tolist(), empty.shape) == ([5, 3, 1], [9, 6, 3], (0,))
    assert added.tolist() == [[0, 1]] * 5


def test_slices_and_splits_of_open_sizes():
    x = matrices((7, 4), (1, 6), (0, 2))
    bounds = [(1, -1, 1), (-3, END, 2), (-1, -END, -1), (5, 1, -2), (-99, 2, 1), (0, 10**9, 1)]
    cases = [Case("Slice", x, const(a), const(b), const(0), const(c)) for a, b, c in bounds]
    cases += [
        Case("Slice", normal(4), const(a), const(b), const(0), const(c)) for a, b, c in bounds
    ]
    cases += [
        Case("Slice", x, Const([0, 1], "int32"), Const([-1, 3], "int32")),
        Case("Split", matrices((7, 4), (9, 6)), outputs=3, num_outputs=3),
        Case("Split", x, Open([ints([1, 3]), ints([6, 0]), ints([1, 1])]), outputs=2, axis=-1),
    ]
    compare_cases(cases)


def test_pads_of_every_mode_crop_too():
    x, cases = matrices((4, 5), (6, 4)), []
    for mode in ("constant", "edge", "reflect", "wrap"):
        cases += [
            Case("Pad", x, const(1, 2, 3, 0), mode=mode),
            Case("Pad", x, Open([ints([2, 1]), ints([0, 3])]), None, const(-1), mode=mode),
        ]
    cases += [
        Case("Pad", x, const(-1, 1, 1, -2), np.float32(7)),
        Case("Pad", x, const(-1, 1, 1, -1), mode="reflect"),
        Case("CenterCropPad", x, Open([ints([3, 8]), ints([9, 1])])),
    ]
    compare_cases(cases)


def test_pads_may_be_wider_than_the_input():
    modes = ["edge", "reflect", "wrap"]
    x = Open([floats(3), floats(1)])
    runs = run_cases(*(Case("Pad", x, const(7, 8), mode=mode) for mode in modes))
    for array, results in zip(x.arrays, runs, strict=True):
        assert [y.tolist() for y in results] == [np.pad(array, (7, 8), m).tolist() for m in modes]


def test_gathers_and_scatters():
    x, rows = matrices((3, 4), (5, 4)), ints([[1, -1, 0], [-3, 1, 2]])
    cases = [
        Case("Gather", x, rows, axis=1),
        Case("Gather", x, Const(-1, "int64")),
        Case("Gather", x, ints([]), axis=0),
        Case("GatherElements", x, rows.astype("int32")),
        Case("GatherND", x, ints([[[-1, 2]], [[0, -4]]])),
        Case("GatherND", normal(2, 3, 4), ints([[2], [-3]]), batch_dims=1),
        Case("ScatterElements", x, rows, normal(2, 3), axis=1),
        Case("OneHot", rows, Open([ints(2), ints(5)]), np.float32([-1, 3]), axis=1),
        Case("ReverseSequence", normal(4, 3, 2), ints([4, 1, 2])),
    ]
    for reduction in ("add", "mul", "max", "min"):
        cases += [Case("ScatterND", x, ints([[2], [0], [2]]), normal(3, 4), reduction=reduction)]
    compare_cases(cases)


def test_sizes_that_depend_on_data():
    numbers = np.random.default_rng(0).integers
    x = Open([numbers(0, 3, shape).astype("f4") for shape in [(37, 2), (1, 3), (8, 1)]])
    cases = [
        Case("NonZero", x),
        Case("Compress", matrices((4, 3), (3, 3)), np.array([True, False, True]), axis=0),
        Case("Compress", normal(2, 2), Open([np.zeros(4, bool), np.ones(3, bool)])),
        Case("Range", *(Open([ints(a), ints(b)]) for a, b in [(1, 9), (8, -3), (3, -4)])),
        Case("Range", np.float32(0.5), Open([np.array(n, "f4") for n in (3, -1)]), np.float32(0.3)),
        Case("Expand", matrices((3, 1), (1, 4)), Open([ints([2, 1, 5]), ints([1, 3, 1])])),
        Case("Tile", matrices((3, 1), (2, 2)), Open([ints([2, 3]), ints([1, 0])])),
        Case("Trilu", matrices((3, 4), (5, 2)), Open([ints(1), ints(-2)]), upper=0),
    ]
    for axis in (None, 0, -1):
        cases += [Case("Unique", x, outputs=4, axis=axis, sorted=order) for order in (0, 1)]
    compare_cases(cases)


def test_the_attributes_of_old_opsets():
    x = matrices((1, 4, 2, 6), (1, 4, 4, 2))
    cases = [
        Case("Slice", x, starts=[1, -2], ends=[3, 1000], axes=[1, 3]),
        Case("Pad", x, pads=[0, 0, 1, 0, 0, 1, 0, 2], value=1.5),
        Case("Split", x, outputs=2, axis=1, split=[1, 3]),
        Case("Split", x, outputs=2, axis=2),
        Case("Squeeze", x, axes=[0]),
        Case("Unsqueeze", x, axes=[4, 0]),
        Case("Scatter", normal(3), ints([2]), normal(1)),
        Case("DepthToSpace", x, blocksize=2),
        Case("SpaceToDepth", x, blocksize=2),
        Case("EyeLike", matrices((2, 3), (4, 2)), k=-1, dtype=7),
    ]
    compare_cases(cases, opset=9)


def test_an_index_out_of_range_is_an_error_that_shows_it():
    text = """g (float[n] x, int64[1] read, int64[1] written) => (y) {
        found = Gather (x, read)
        y = ScatterElements (x, written, found)
    }"""
    module = ts.compile(parse(text))
    for read, written, shown in [(3, 0, 3), (-4, 0, -4), (0, 5, 5), (0, -END, -END)]:
        with pytest.raises(IndexError, match=f"index {shown} is out of range.* size 3"):
            module(floats(3), ints([read]), ints([written]))
