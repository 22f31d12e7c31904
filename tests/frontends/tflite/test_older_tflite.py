"""What published files have, though today's converter no longer writes it, against LiteRT."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from support import normal
from tflite_models import Written, assert_agree, litert, schema

import tensorsmith as ts


def agrees(model, tmp_path, **peer):
    path = model.save(tmp_path / "model.tflite")
    assert_agree(ts.compile(path).run(model.inputs), litert(path, **peer)(model.inputs))


def test_a_fused_lstm_clips_its_memory_and_keeps_it(tmp_path):
    model = Written()
    x = model.input("x", normal(2, 9, 3))
    weights = [model.constant(normal(4, n, seed=gate)) for n in (3, 4) for gate in range(4)]
    biases = [model.constant(normal(4, seed=gate) + 2) for gate in range(4)]
    state = [model.tensor((2, 4), isVariable=True) for _ in range(2)]
    options = schema.UnidirectionalSequenceLSTMOptionsT(schema.ActivationFunctionType.TANH, 1.5)
    inputs = [x, *weights, -1, -1, -1, *biases, -1, -1, *state]
    model.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [model.output("y", (2, 9, 4))], options)
    path = model.save(tmp_path / "model.tflite")
    session, peer = ts.compile(path).session(), litert(path)
    for _ in range(2):
        assert_agree(session.run(model.inputs), peer(model.inputs))


@pytest.mark.slow
@pytest.mark.parametrize("regular", [False, True])
def test_the_end_of_a_detector(tmp_path, regular):
    model, random = Written(), np.random.default_rng(0)
    offsets = model.input("offsets", normal(1, 40, 4))
    scores = model.input("scores", random.random((1, 40, 4), "float32"))
    anchors = model.constant(random.uniform(0.3, 0.6, (40, 4)).astype("float32"))
    options = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"detections_per_class": 3, "use_regular_nms": regular}
    options |= {"nms_score_threshold": 0.6, "nms_iou_threshold": 0.3}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    outputs = [model.output(name, ()) for name in ("boxes", "classes", "best", "count")]
    packed = bytes(flexbuffers.Dumps(options))
    model.add("TFLite_Detection_PostProcess", [offsets, scores, anchors], outputs, packed)
    path = model.save(tmp_path / "model.tflite")
    actual, expected = ts.compile(path).run(model.inputs), litert(path)(model.inputs)
    count = int(expected["count"][0])
    assert 3 < count < 12 and not actual["boxes"][:, count:].any()
    # LiteRT leaves in the other rows whatever was there.
    assert_agree(
        *(
            {n: x[:, :count] if x.ndim > 1 else x for n, x in one.items()}
            for one in (actual, expected)
        )
    )


def test_mediapipe_s_transposed_convolution(tmp_path):
    model = Written()
    x = model.input("x", normal(1, 4, 6, 3))
    inputs = [x, model.constant(normal(2, 2, 2, 3)), model.constant(normal(2))]
    y = model.output("y", (1, 8, 12, 2))
    model.add("Convolution2DTransposeBias", inputs, [y], struct.pack("<3i", 1, 2, 2))
    agrees(model, tmp_path, xnnpack=True)


def test_uint8_nibbles_sparse_weights_and_rare_operators(tmp_path):
    model, random = Written(), np.random.default_rng(0)
    pixels = model.input(
        "pixels", random.integers(110, 130, (1, 4, 4, 2), "uint8"), scale=0.5, zero=120
    )
    weight = model.constant(random.integers(127, 136, (3, 2, 2, 2), "uint8"), scale=0.25, zero=131)
    bias = model.constant(np.int32([8, -24, 0]), scale=0.125)
    y = model.output("uint8", (1, 4, 4, 3), "uint8", 0.1713, 100)
    model.add("CONV_2D", [pixels, weight, bias], [y], schema.Conv2DOptionsT(0, 1, 1))

    table = model.constant(random.integers(0, 256, 6, "uint8"), (3, 4), "int4", scale=[1, 2, 3.0])
    rows = model.input("rows", np.int32([2, 0, 1]))
    model.add("EMBEDDING_LOOKUP", [rows, table], [model.output("nibbles", (3, 4))])

    # Blocks of 1 by 2, of which the first row has the second and the last row has both.
    segments, indices = (schema.Uint8VectorT(x) for x in ([0, 1, 1, 3], [1, 0, 1]))
    levels = [(0, 3), (1, 0, 3, segments, 3, indices), (0, 2)]
    sparsity = schema.SparsityParametersT(
        [0, 1, 2], [1], [schema.DimensionMetadataT(*x) for x in levels]
    )
    sparse = model.constant(normal(6), (3, 4), sparsity=sparsity)
    model.add("DENSIFY", [sparse], [dense := model.tensor((3, 4))])
    x = model.input("x", normal(1, 2, 3, 4))
    model.add("PRELU", [x, dense], [model.output("sparse", (1, 2, 3, 4))])

    model.add("L2_POOL_2D", [x], [model.output("l2", ())], schema.Pool2DOptionsT(0, 2, 1, 2, 2))
    model.add("RESHAPE", [x], [model.output("flat", ())], schema.ReshapeOptionsT([-1, 2]))
    model.add("FAKE_QUANT", [x], [model.output("fake", ())], schema.FakeQuantOptionsT(-0.9, 1, 3))
    update, starts = model.constant(normal(1, 1, 2, 2)), model.input("at", np.int32([0, 1, 5, -1]))
    model.add("DYNAMIC_UPDATE_SLICE", [x, update, starts], [model.output("updated", ())])
    agrees(model, tmp_path)
