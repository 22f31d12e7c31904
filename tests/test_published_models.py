"""Published models against ONNX Runtime, at several input sizes from one library."""

import numpy as np
import onnxruntime
import pytest
from models import MODELS
from support import assert_close

import tensorsmith as ts
from tensorsmith.measure.checking.model_check import Check

pytestmark = pytest.mark.slow

SIZES = {
    "resnet50": [{}, {"batch": 2, "side": 161}],
    "mobilenet_v2": [{}, {"batch": 3, "side": 96}],
    "minilm": [{}, {"batch": 3, "length": 17}],
    "minilm_fused": [{"batch": 3, "length": 17}],
    "vit": [{}, {"batch": 2}],
    "distilgpt2": [{"length": 9, "past": 0}, {"batch": 2, "length": 1, "past": 33}],
    "whisper_encoder": [{}, {"batch": 2}],
}


def runs(name, sizes):
    """Our outputs and ONNX Runtime's, in pairs."""
    model = MODELS[name]
    module, session = ts.compile(model.path()), onnxruntime.InferenceSession(model.path())
    for size in sizes:
        inputs = model.inputs(**size)
        yield from zip(module.run(inputs).values(), session.run(None, inputs), strict=True)


@pytest.mark.parametrize("name", SIZES)
def test_published_model(name):
    for actual, expected in runs(name, SIZES[name]):
        assert np.isfinite(expected).all()
        assert_close(actual, expected, 1e-4)


def test_quantised_model_agrees_between_its_roundings():
    check = Check(MODELS["minilm_int8"].path(), ts.compile)
    report = check.run(MODELS["minilm_int8"].inputs(batch=2, length=17), {})
    assert report.agrees, report
