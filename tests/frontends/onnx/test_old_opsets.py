"""Opsets before 7, in what they say otherwise than later ones."""

import numpy as np
import onnx
import pytest
from onnx_text import assert_same, parse
from support import normal

import tensorsmith as ts
from tensorsmith.measure.checking.model_check import Check

BROADCASTS = """g (float[n, 3, 3, 3] x, float[3] c) => (scaled, last, sloped) {
    scaled = Mul <broadcast = 1, axis = 1> (x, c)
    last = Add <broadcast = 1> (x, c)
    sloped = PRelu (x, c)
}"""


def test_broadcasting_along_an_axis(tmp_path):
    onnx.save(parse(BROADCASTS, 6, 3), path := tmp_path / "old.onnx")
    module, x, c = ts.compile(path), normal(2, 3, 3, 3), normal(3)
    scaled = x * c[:, None, None]
    assert_same(module(x, c), [scaled, x + c, np.where(x < 0, scaled, x)])
    assert Check(path, ts.compile, module).run({}, {}).agrees


def test_the_first_opset():
    text = """g (float[1, 1, 2, 2] x) => (flat, whole, joined, padded, large, image) {
        flat = Reshape <shape = [0, -1], consumed_inputs = [0]> (x)
        whole = Cast <to = "INT32"> (x)
        joined = Concat (x, x)
        padded = Pad <paddings = [0, 1, 0, 0]> (flat)
        large = Upsample <height_scale = 2.0, width_scale = 1.0> (x)
        image = ImageScaler <scale = 2.0, bias = [1.0]> (x)
    }"""
    x = normal(1, 1, 2, 2) * 9
    flat = x.reshape(1, 4)
    wanted = flat, np.int32(x), x.repeat(2, 1), np.pad(flat, [(0, 0), (1, 0)]), x.repeat(2, 2)
    assert_same(ts.compile(parse(text, 1, 3))(x), [*wanted, 2 * x + 1])


def test_training_is_refused():
    with pytest.raises(ts.Error, match="training mode is not supported in opset 6"):
        ts.compile(parse("g (float[2] x) => (y) { y = Dropout <is_test = 0> (x) }", 6, 3))
