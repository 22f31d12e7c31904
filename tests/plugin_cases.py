"""The plugins that tests use, and what they should give."""

from pathlib import Path

import numpy as np
import onnx.parser

from tensorsmith import te

EXTERNS = Path(__file__).parent / "plugins" / "externs"


def extern(name, **files):
    return {"name": name, "header": "ops.h", **files}


def cxx_spec():
    return {
        "Saturate": {
            "inputs": [{"name": "x", "dtype": "T"}],
            "outputs": [{"name": "y", "dtype": "T"}],
            "attrs": [{"name": "top", "type": "float"}],
            "support_dtypes": {"T": ["float", "double", "half", "bfloat16"]},
            "externs": {
                "infer_output": extern("acme::like_first"),
                "cpu_compute": extern("acme::saturate", source="ops.cc"),
            },
        },
        "Peaks": {
            "inputs": [{"name": "x", "dtype": "T"}],
            "outputs": [{"name": "values", "dtype": "T"}, {"name": "places", "dtype": "long"}],
            "attrs": [{"name": "width", "type": "int", "default_value": "2"}],
            "support_dtypes": {"T": ["float", "int"]},
            "externs": {"infer_output": extern("infer_peaks"), "cpu_compute": extern("peaks")},
        },
        "Blend": {
            "inputs": [
                {"name": "a", "dtype": "float32", "layout": "NCHW"},
                {"name": "b", "dtype": "int32", "ndim": 4},
            ],
            "outputs": [{"name": "y", "dtype": "float32"}],
            "buffers": [{"name": "item", "dtype": "double"}],
            "attrs": [
                {"name": "weights", "type": "list(float)"},
                {"name": "mode", "type": "string", "default_value": "add"},
                {"name": "rounded", "type": "bool", "default_value": "false"},
            ],
            "externs": {
                "infer_output": extern("acme::like_first"),
                "infer_buffer": extern("infer_blend_buffer"),
                "cpu_compute": extern("blend"),
            },
        },
    }


def peaks(x, width=2):
    windows = x[..., : x.shape[-1] // width * width].reshape(*x.shape[:-1], -1, width)
    return windows.max(-1), windows.argmax(-1)


def shrink(x, by=1.0):
    """Moves each element towards zero."""
    return te.compute(x.shape, lambda *i: x[i] - te.max(te.min(x[i], by), -by))


def shrunk(x, by=1.0):
    return x - np.clip(x, -by, by)


def onnx_model(text, **weights):
    header = '<ir_version: 9, opset_import: ["": 19, "com.acme": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model
