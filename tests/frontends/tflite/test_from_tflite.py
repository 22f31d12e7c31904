"""Whole models: their layout, quantisation, state and signatures, `check`, and damaged files."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from support import normal
from tflite_models import Written, assert_agree, convert, int8, litert, schema

import tensorsmith as ts
from tensorsmith.frontends import import_model
from tensorsmith.frontends.tflite import schema as ours
from tensorsmith.frontends.tflite.model_file import read_tflite
from tensorsmith.measure.checking.peers import open_check

nn = tf.nn
PHOTOS = {"photo": normal(2, 12, 10, 3)}


def network(photo):
    """A block of an EfficientNet, between a stem and a head."""
    padded = tf.pad(photo, [[0, 0], [3, 1], [0, 2], [0, 0]])
    x = nn.relu6(nn.conv2d(padded, normal(3, 3, 3, 8) / 4, 2, "VALID") + normal(8))
    y = nn.silu(nn.depthwise_conv2d(x, normal(3, 3, 8, 1) / 3, [1] * 4, "SAME") + normal(8, seed=1))
    gate = nn.conv2d(tf.reduce_mean(y, (1, 2), True), normal(1, 1, 8, 8), 1, "SAME")
    joined = tf.concat([x + y * tf.sigmoid(gate), x[..., 2:]], -1)
    return {"scores": nn.softmax(tf.reduce_mean(joined, (1, 2)) @ (normal(14, 5) / 4) + normal(5))}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return convert(tmp_path_factory.mktemp("f") / "a.tflite", network, PHOTOS, open_axes=(0,))


@pytest.fixture(scope="module")
def levels(tmp_path_factory):
    types = {"inference_input_type": tf.uint8, "inference_output_type": tf.int8}
    path = tmp_path_factory.mktemp("q") / "a.tflite"
    return convert(path, network, PHOTOS, **int8(PHOTOS, **types))


def test_a_network_takes_any_batch(floats):
    module = ts.compile(floats)
    for inputs in (PHOTOS, {"photo": normal(1, 12, 10, 3)}):
        assert_agree(module.run(inputs), litert(floats, xnnpack=True)(inputs))


def test_only_the_input_is_transposed_and_convolutions_pad(floats, levels):
    for path in (floats, levels):
        nodes = import_model(path).nodes
        names = [node.operator.name for node in nodes if not node.outputs[0].is_constant]
        assert (names.count("transpose"), names.count("pad")) == (1, 0)


def test_int8_is_multiplied_as_integers_and_checked_layer_by_layer(levels):
    check = open_check(levels, ts.compile)
    assert all(
        name in check.module.get_source("graph") for name in ("integer_dep", "rounded_swish")
    )
    report = check.run({}, {})
    ours, theirs = check.module.run(report.inputs), litert(levels, xnnpack=True)(report.inputs)
    assert np.abs(ours["scores"].astype(int) - theirs["scores"]).max() <= 2
    assert report.agrees and report.reference == "LiteRT"
    found = json.loads(import_model(levels).metadata["quantization"])
    assert found["scores"] == {"scale": 1 / 256, "zero_point": -128}


def miscompiling(source):
    """A compiler that takes the logistic function for tanh."""
    model = source if hasattr(source, "signatures") else read_tflite(source)
    [(key, signature)] = model.signatures.items()
    wrong = [
        replace(x, name=x.name.replace("LOGISTIC", "TANH")) for x in signature.subgraph.operators
    ]
    signature = replace(signature, subgraph=replace(signature.subgraph, operators=wrong))
    return ts.compile(replace(model, signatures={key: signature}))


@pytest.mark.slow
def test_check_names_the_layer_at_fault_and_a_stale_library(levels):
    check = open_check(levels, miscompiling)
    report = check.run({}, {})
    assert not report.agrees and report.first[0].startswith("LOGISTIC")
    report = open_check(levels, ts.compile, check.module).run({}, {})
    assert not report.agrees and "differs from a new build" in report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8 weights", "float16 weights", "int16 activations"])
def test_other_kinds_of_quantisation(tmp_path, kind):
    def tagger(tokens):
        hidden = nn.relu(tf.gather(normal(50, 32), tokens) @ normal(32, 40) + normal(40))
        return {"tags": hidden}

    inputs = {"tokens": np.arange(48, dtype="int32").reshape(2, 24)}
    wide = {tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8}
    settings = {
        "int8 weights": int8(inputs, representative_dataset=None),
        "float16 weights": int8(
            inputs,
            representative_dataset=None,
            target_spec=tf.lite.TargetSpec(supported_types=[tf.float16]),
        ),
        "int16 activations": int8(inputs, target_spec=tf.lite.TargetSpec(wide)),
    }[kind]
    path = convert(tmp_path / "a.tflite", tagger, inputs, **settings)
    stored = {x.dtype for one in read_tflite(path).subgraphs[0].operators for x in one.inputs if x}
    report = open_check(path, ts.compile).run({}, {})
    assert kind.split()[0] in stored and report.agrees and report.inputs["tokens"].max() > 40


class Meter(tf.Module):
    def __init__(self):
        self.total = tf.Variable([1.0, 2.0], name="total")

    @tf.function(input_signature=[tf.TensorSpec([2], name="x")], autograph=False)
    def add(self, x):
        return {"sum": self.total.assign_add(x)}

    @tf.function(input_signature=[tf.TensorSpec([None], name="v")], autograph=False)
    def double(self, v):
        return {"twice": v * 2}


@pytest.mark.slow
def test_signatures_are_functions_and_variables_are_state(tmp_path):
    meter = Meter()
    tf.saved_model.save(meter, tmp_path, {"a double": meter.double, "serving_default": meter.add})
    path = tmp_path / "meter.bin"
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert())
    module, x = ts.compile(path), np.float32([10, 20])
    session = module.session()
    assert [session.run({"x": x})["sum"].tolist() for _ in range(2)] == [[11, 22], [21, 42]]
    assert module["a_double"](x).tolist() == [20, 40]


def test_shapes_and_constants(floats):
    assert import_model(floats, {"photo": (4, "h", 6, 3)}).outputs["scores"].shape == (4, 5)
    assert not import_model(floats, constants=PHOTOS).inputs
    with pytest.raises(ts.Error, match="there is no input 'x'; the inputs are 'photo'"):
        import_model(floats, {"x": (1,)})
    with pytest.raises(ts.Error, match=r"input 'photo': .* rank of the model's \(\?, 12, 10, 3\)"):
        import_model(floats, {"photo": (1, 2)})


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("SVDF", "float32", r"operators: SVDF \(at 't1'\)$"),
        ("edgetpu-custom-op", "uint8", "compiled for an accelerator"),
        ("FlexStringLower", "string", "without its steps on text"),
        ("RESHAPE", "string", "holds text"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, name, dtype, message):
    model = Written()
    model.graph.inputs.append(model.tensor((1,), dtype))
    model.add(name, [0], [model.output("y", (1,), dtype)])
    with pytest.raises(NotImplementedError, match=message):
        ts.compile(model.save(tmp_path / "a.tflite"))


def test_the_numbers_are_those_of_the_schema():
    for table, names in ((ours.OPERATORS, schema.BuiltinOperator), (ours.TYPES, schema.TensorType)):
        assert all(getattr(names, name.upper()) == at for at, name in table.items())


def test_a_damaged_file_gets_an_error_of_ours(floats, levels, tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "damaged.tflite", 0
    for whole in (floats.read_bytes(), levels.read_bytes()):
        path.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(ValueError, match="cut short or damaged"):
            import_model(path)
        for _ in range(40):
            data = bytearray(whole)
            for _ in range(rng.choice([2, 8])):
                data[rng.randrange(8, len(data))] = rng.choice([0, 1, 255, rng.randrange(256)])
            path.write_bytes(data)
            try:
                import_model(path)
            except ts.Error as error:
                assert not isinstance(error, AssertionError)
                refused += 1
    assert refused > 30
