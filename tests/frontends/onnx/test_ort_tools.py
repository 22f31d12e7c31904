"""Models as ONNX Runtime's optimisers and quantisers write them, through `check`."""

import numpy as np
import onnx
import pytest
from support import normal

import tensorsmith as ts
from tensorsmith.measure.checking.model_check import Check

ort = pytest.importorskip("onnxruntime")

LAYERS = """<ir_version: 10, opset_import: ["": 21]>
    layers (int64[n] ids) => (float[n, 128] y) {
        x = Gather (table, ids)
        h = MatMul (x, first)
        s = Sigmoid (h)
        g = Mul (h, s)
        y = MatMul (g, second)
    }"""
WEIGHTS = {"table": normal(96, 64), "first": normal(64, 192) / 8, "second": normal(192, 128)}


def layers():
    model = onnx.parser.parse_model(LAYERS)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in WEIGHTS.items())
    return model


def checked(path, *operators):
    assert set(operators) <= {node.op_type for node in onnx.load(path).graph.node}
    module = ts.compile(path)
    report = Check(path, ts.compile, module).run({}, {})
    assert report.agrees and report.reference == "ONNX Runtime", report
    return module


def optimised(source, path, level="ORT_ENABLE_EXTENDED"):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    ort.InferenceSession(source, options)
    return path


@pytest.mark.parametrize(
    ("form", "accuracy", "operator"),
    [
        ("QOperator", 4, "MatMulNBits"),
        pytest.param("QOperator", 0, "GatherBlockQuantized", marks=pytest.mark.slow),
        pytest.param("QDQ", 0, "DequantizeLinear", marks=pytest.mark.slow),
    ],
)
def test_four_bits_stay_four_bits(form, accuracy, operator, tmp_path):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        layers(),
        block_size=32,
        accuracy_level=accuracy,
        quant_format=QuantFormat[form],
        op_types_to_quantize=("MatMul", "Gather")[: 2 - (form == "QDQ")],
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path := tmp_path / "q4.onnx"), True)
    module = checked(path, operator)
    # Each block also has a float32 scale and a zero point.
    floats = WEIGHTS["table"].nbytes if form == "QDQ" else 0
    packed = module._image.description["weight_bytes"] - floats
    assert 8 * packed < 5.4 * sum(x.size for x in WEIGHTS.values())
    assert ("round_blocks" in module.get_source("graph")) == (accuracy == 4)


@pytest.mark.slow
def test_a_dynamically_quantised_model_after_the_optimiser(tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(layers(), tmp_path / "int8.onnx", weight_type=QuantType.QUInt8)
    path = optimised(tmp_path / "int8.onnx", tmp_path / "fused.onnx")
    checked(path, "DynamicQuantizeMatMul", "QuickGelu")


@pytest.mark.slow
def test_a_dynamically_quantised_lstm(tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        lstm (float[9, 1, 16] x) => (float[9, 2, 1, 8] y) {
            y = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r) }""")
    weights = {"w": normal(2, 32, 16) / np.float32(4), "r": normal(2, 32, 8) / np.float32(4)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    quantize_dynamic(
        model, path := tmp_path / "q.onnx", per_channel=True, weight_type=QuantType.QUInt8
    )
    checked(path, "DynamicQuantizeLSTM")


@pytest.mark.slow
def test_check_follows_a_branch_to_the_layers_that_round():
    from tensorsmith.measure.checking.inner_tensors import Layers
    from tensorsmith.measure.checking.references import open_reference

    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        merged (float[4] x, bool c) => (float[4] y) {
            y = If (c) <
                then_branch = a () => (float[4] p) {
                    q, s, z = DynamicQuantizeLinear (x)
                    p = DequantizeLinear (q, s, z)
                },
                else_branch = b () => (float[4] r) { r = Neg (x) }
            >
        }""")
    inputs = {"x": normal(4), "c": np.array(True)}
    found = Layers(model, inputs, open_reference(model, None), ts.compile, 1e-4).outputs()
    assert {one.name: one.agrees for one in found} == {"q": True, "y": True}
