"""Small ONNX models, written in ONNX's own text format."""

import numpy as np
import onnx.parser
from onnx_cases import onnx_runtime
from support import assert_close

import tensorsmith as ts


def parse(text, opset=19, ir_version=9):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header}\n{text}")


def floats(*shape):
    """0, 1, 2... in `shape`."""
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def ints(values):
    return np.array(values, np.int64)


def assert_same(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            assert_close(found, wanted, tolerance)
        else:
            np.testing.assert_array_equal(found, wanted)


def agrees(text, *feeds, opset=19):
    """One library gives what ONNX Runtime does for each of `feeds`. Returns the module."""
    model = parse(text, opset)
    module = ts.compile(model)
    for feed in feeds:
        assert_same(list(module.run(feed).values()), onnx_runtime(model, feed))
    return module
