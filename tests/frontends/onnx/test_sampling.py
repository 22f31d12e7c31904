"""Operators that read at places from data, and those that put blocks and maxima back."""

import itertools

import numpy as np
import pytest
from onnx_cases import Case, Const, Open, compare_cases, onnx_reference, run_cases
from support import normal

import tensorsmith as ts

IMAGES = Open([normal(2, 9, 6, 7), normal(2, 9, 11, 4)])


@pytest.mark.parametrize(
    "mode", ["nearest", "linear", pytest.param("cubic", marks=pytest.mark.slow)]
)
def test_grid_sample(mode):
    grid = Open([normal(2, 3, 5, 2) * 2, normal(2, 3, 2, 2)])
    options = itertools.product(["zeros", "border", "reflection"], [0, 1])
    cases = [
        Case("GridSample", IMAGES, grid, mode=mode, padding_mode=padding, align_corners=corners)
        for padding, corners in options
    ]
    compare_cases(cases, opset=20)


def test_volumes_and_affine_grids():
    sizes = Open([np.array([2, 1, 3, 4]), np.array([2, 1, 5, 2])])
    cases = [
        Case("GridSample", normal(1, 2, 3, 4, 5), normal(1, 2, 2, 3, 3)),
        Case("AffineGrid", normal(2, 2, 3), sizes),
        Case("AffineGrid", normal(2, 3, 4), Const([2, 1, 2, 3, 4]), align_corners=1),
    ]
    compare_cases(cases, opset=20)


def test_wild_places_read_nothing_outside_the_image():
    grid = np.array([np.inf, -np.inf, np.nan, 1e30, 0, 0], "float32").repeat(2).reshape(1, 1, 6, 2)
    x = np.full((1, 1, 3, 3), 2, "float32")
    paddings = ["zeros", "border", "reflection"]
    [results] = run_cases(*(Case("GridSample", x, grid, padding_mode=p) for p in paddings))
    assert [y[0, 0, 0, 3:].tolist() for y in results] == [[0, 2, 2], [2, 2, 2], [2, 2, 2]]


def test_regions():
    boxes = np.array([[0, 0, 12, 10], [2.5, 1, 7, 9.5], [-5, 3, 30, 4], [3, 3, 3, 3]], "float32")
    images = np.array([0, 1, 1, 0])
    regions, owners = Open([boxes, boxes[:0]]), Open([images, images[:0]])
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    legacy = {"coordinate_transformation_mode": "output_half_pixel"}
    joined = np.column_stack([images, boxes]).astype("float32")
    cases = [
        Case("RoiAlign", IMAGES, regions, owners, **bins),
        Case("RoiAlign", IMAGES, boxes, images, sampling_ratio=2, **bins, **legacy),
        Case("RoiAlign", IMAGES, boxes, images, mode="max", sampling_ratio=1, **bins),
        Case("MaxRoiPool", IMAGES, joined, pooled_shape=[2, 3], spatial_scale=0.5),
    ]
    compare_cases(cases, opset=16)
    with pytest.raises(ts.Error, match="region is in image 2 of 2"):
        run_cases(Case("RoiAlign", IMAGES, boxes, images + 1))
    with pytest.raises(ts.Error, match="would take 5000 samples"):
        run_cases(Case("RoiAlign", IMAGES, boxes, images, sampling_ratio=5000))
    flat, whole = np.full((1, 1, 999, 999), 0.725, "float32"), np.float32([[0, 0, 999, 999]])
    np.testing.assert_allclose(
        run_cases(Case("RoiAlign", flat, whole, images[:1] * 0)), 0.725, 1e-5
    )


def test_deformable_convolution():
    inputs = normal(2, 4, 5, 6), Const(normal(6, 2, 2, 3)), normal(2, 24, 3, 4) * 2
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    extras = Const(normal(6)), normal(2, 12, 3, 4)
    case = Case("DeformConv", *inputs, *extras, group=2, offset_group=2, **geometry)
    compare_cases([case], peer=onnx_reference)


def test_blocks_maxima_and_crops():
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    blocks = Open([normal(2, 12, 12), normal(2, 12, 6)])
    sizes = Open([np.array([5, 6]), np.array([3, 5])])
    places = np.random.default_rng(0).permutation(48)[:12].reshape(1, 2, 2, 3)
    pooled, window = normal(1, 2, 2, 3), {"kernel_shape": [2, 2], "strides": [2, 2]}
    cases = [
        Case("Col2Im", blocks, sizes, Const([2, 3]), **geometry),
        Case("MaxUnpool", pooled, places, **window),
        Case("MaxUnpool", pooled, places, np.array([1, 2, 5, 7]), **window),
        Case("CenterCropPad", IMAGES, sizes, axes=[-1, 2]),
    ]
    compare_cases(cases, opset=18)
    with pytest.raises(ts.Error, match="out of range"):
        run_cases(Case("MaxUnpool", pooled, places + 48, **window))


def test_causal_convolution():
    x, weight = Open([normal(2, 3, 7), normal(2, 3, 1)]), Const(normal(3, 1, 3))
    state = Const(normal(3)), normal(2, 3, 4)
    cases = [
        Case("CausalConvWithState", x, weight, outputs=2),
        Case("CausalConvWithState", x, weight, *state, outputs=2, dilation=2, activation="silu"),
    ]
    compare_cases(cases, opset=29, peer=onnx_reference)
