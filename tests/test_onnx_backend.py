import numpy as np
import onnx
import onnx_suite
import operator_table
import pytest
from onnx import helper

import tensorsmith as ts
from tensorsmith import onnx_backend

SHARDS = 12
SAMPLE = [
    "add_bcast",
    "attention_4d_gqa_causal",
    "averagepool_2d_ceil",
    "cumsum_2d_axis_1",
    "gather_elements_negative_indices",
    "layer_normalization_3d_axis1_epsilon_expanded",
    "loop11",
    "nonzero_example",
    "qlinearconv",
    "reshape_negative_dim",
    "sce_mean_weight_ii",
    "top_k",
]


def assert_as_on_record(batches):
    outcomes = [outcome for batch in batches for outcome in onnx_suite.run(batch)]
    surprises = [str(outcome) for outcome in outcomes if not outcome.is_expected]
    assert outcomes
    assert not surprises, "\n".join(surprises)


def test_a_sample_of_the_node_tests():
    assert_as_on_record([name] for name in SAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(0, SHARDS, 2))
def test_half_of_the_node_tests(shard):
    """CI has no room for all. `python tests/onnx_suite.py` runs them."""
    assert_as_on_record(list(onnx_suite.batches(onnx_suite.cases()))[shard::SHARDS])


def test_the_record_is_of_this_suite():
    cases, record = onnx_suite.cases(), onnx_suite.RECORD
    assert onnx.__version__.startswith(f"{record['onnx']}.")
    assert len(cases) == record["cases"]
    assert onnx_suite.EXPECTED.keys() <= cases.keys()
    assert len(cases) - onnx_suite.count("refused") - onnx_suite.count("differs") >= 1850


def test_the_table_of_operators_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page(), "run tests/operator_table.py"


def test_a_model_is_compiled_again_for_another_axis():
    x = np.arange(6, dtype="float32").reshape(2, 3)
    inputs = [
        helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape),
        helper.make_tensor_value_info("axes", onnx.TensorProto.INT64, [1]),
    ]
    node = helper.make_node("ReduceSum", ["x", "axes"], ["y:0"], keepdims=0)
    graph = helper.make_graph([node], "sum", inputs, [helper.make_empty_tensor_value_info("y:0")])
    prepared = onnx_backend.prepare(helper.make_model(graph))
    np.testing.assert_array_equal(prepared.run([x, np.int64([0])])[0], x.sum(0))
    np.testing.assert_array_equal(prepared.run({"axes": [1], "x": x})["y:0"], x.sum(1))
    np.testing.assert_array_equal(prepared.run([-x, np.int64([0])])[0], -x.sum(0))
    with pytest.raises(ts.Error, match="expected 2 inputs, got 1"):
        prepared.run(x)
    with pytest.raises(ts.Error, match="'axes' is missing"):
        prepared.run({"x": x})


def test_a_node_has_the_meaning_of_its_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((2, 2, 4), "float32")
    assert (onnx_backend.run_node(node, [x]).y == 1 / 4).all()
    assert (onnx_backend.run_node(node, [x], opset_version=11).y == 1 / 8).all()


def test_refusals():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:1")
    with pytest.raises(ts.Error, match="cannot run on 'CUDA'"):
        onnx_backend.prepare(onnx.ModelProto(), "CUDA")
    with pytest.raises(ts.Error, match=r"expected an onnx\.ModelProto"):
        onnx_backend.prepare("model.onnx")
