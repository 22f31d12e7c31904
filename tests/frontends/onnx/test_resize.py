import random

import numpy as np
import pytest
from onnx_cases import Case, Const, Open, compare_cases, onnx_reference, run_cases
from support import assert_close, normal

import tensorsmith as ts


def scales(*spatial):
    return Const([1, 1, *spatial], "float32")


def test_fractional_scales():
    x = np.arange(9, dtype="float32").reshape(1, 1, 3, 3)
    [(nearest, linear)] = run_cases(
        Case("Resize", x, None, scales(1.5, 1.5), mode="nearest"),
        Case("Resize", x, None, scales(2.5, 2.5), mode="linear"),
    )
    np.testing.assert_array_equal(nearest[0, 0], x[0, 0][np.ix_([0, 0, 1, 2], [0, 0, 1, 2])])
    c = np.array([0, 0.1, 0.5, 0.9, 1.3, 1.7, 2])
    assert_close(linear[0, 0], 3 * c[:, None] + c)


def _random_resize(rng):
    mode = rng.choice(["nearest", "nearest", "linear", "cubic"])
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": rng.choice([*coordinates, "half_pixel_symmetric"]),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    }
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": -0.5, "exclude_outside": rng.randrange(2)}
    shapes = [(1, 2, rng.randint(4, 13), rng.randint(4, 13)) for _ in range(rng.choice([1, 2]))]
    x = Open([normal(*shape) for shape in shapes])
    if rng.random() < 0.5:
        factors = scales(*rng.choices([0.5, 0.6, 0.7, 1.5, 2, 3, 7 / 3], k=2))
        return Case("Resize", x, None, factors, **attributes)
    policy = rng.choice(["stretch", "stretch", "not_larger", "not_smaller"])
    sizes = Const([rng.randint(3, 20), rng.randint(3, 20)], "int64")
    attributes |= {"axes": [2, 3], "keep_aspect_ratio_policy": policy}
    return Case("Resize", x, None, None, sizes, **attributes)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_random_attributes(seed):
    rng = random.Random(seed)
    compare_cases([_random_resize(rng) for _ in range(14)], opset=19)


def test_antialias_regions_and_integers():
    x = Open([normal(1, 2, 9, 12), normal(1, 2, 14, 5)])
    sizes = Const([1, 2, 4, 7], "int64")
    region = np.array([0, 0, 0.2, -0.13, 1, 1, 1.17, 0.8], "float32")
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    pixels = np.arange(0, 240, 20, dtype="uint8").reshape(1, 1, 3, 4)
    cases = [
        Case("Resize", x, None, scales(0.4, 1.5), mode="linear", antialias=1),
        Case("Resize", x, None, None, sizes, mode="cubic", antialias=1, exclude_outside=1),
        Case("Resize", x, region, None, sizes, mode="linear", **crop),
        Case("Resize", pixels, None, scales(2, 2), mode="cubic"),
    ]
    compare_cases(cases, opset=19, peer=onnx_reference)


def test_scales_and_sizes_given_at_run_time():
    x = normal(1, 2, 10, 6)
    factors = Open([np.array([1, 1, *pair], "float32") for pair in [(0.7, 2), (1.5, 0.5)]])
    sizes = Open([np.array([4, 9]), np.array([13, 1])])
    cases = [
        Case("Resize", x, None, factors),
        Case("Resize", x, None, None, sizes, axes=[2, 3], mode="linear"),
    ]
    compare_cases(cases, opset=19)


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_early_opsets(opset):
    x = Open([normal(1, 2, 5, 6), normal(1, 2, 8, 3)])

    def case(mode, *factors):
        if opset == 7:
            return Case("Upsample", x, scales=[1.0, 1.0, *factors], mode=mode)
        return Case("Upsample" if opset == 9 else "Resize", x, scales(*factors), mode=mode)

    shrunk = [case("nearest", 0.6, 0.7)] if opset == 10 else []
    compare_cases([case("nearest", 2.0, 1.5), case("linear", 2.0, 2.5), *shrunk], opset)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ((None, scales(2, 0)), {}, "scale must be positive"),
        ((None, scales(2)), {}, "3 scales for 4 axes"),
        ((), {}, "neither scales nor sizes"),
        ((None, scales(2, 2)), {"mode": "lanczos"}, "mode cannot be 'lanczos'"),
        ((None, None, Const([1, 1, -2, 2], "int64")), {}, "a size cannot be negative, got -2"),
    ],
)
def test_refusals(inputs, attributes, message):
    with pytest.raises(ts.Error, match=message):
        run_cases(Case("Resize", normal(1, 1, 3, 3), *inputs, **attributes))
