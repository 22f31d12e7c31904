"""Keras models and SavedModels. Each conversion starts TensorFlow anew, so there are few."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tensorsmith as ts
from tensorsmith.frontends.tensorflow import converter_process, from_tensorflow
from tensorsmith.measure.checking.peers import open_check


def names(parameters):
    return [str(parameter) for parameter in parameters]


@pytest.mark.slow
def test_a_keras_model_with_a_recurrent_layer_takes_any_batch(tmp_path):
    keras.utils.set_random_seed(0)
    words, bias = keras.Input((None,), dtype="int32", name="Words"), keras.Input((4,), name="bias")
    states = layers.GRU(4, return_sequences=True, name="states")(layers.Embedding(20, 3)(words))
    best = layers.Add(name="best")([layers.GlobalMaxPooling1D()(states), bias])
    keras.Model([words, bias], [states, best]).save(path := tmp_path / "tagger.keras")
    check = open_check(path, ts.compile)
    assert [(p.name, p.shape[0]) for p in check.parameters] == [
        ("Words", "batch"),
        ("bias", "batch"),
    ]
    for shape in (3, 7), (1, 1):
        report = check.run(
            {"Words": np.arange(np.prod(shape), dtype="int32").reshape(shape) % 20}, {}
        )
        assert report.agrees and [x.name for x in report.outputs] == ["states", "best"]


@pytest.mark.slow
def test_a_saved_model_goes_by_its_folder_or_its_file(tmp_path):
    model = keras.Sequential([keras.Input((3,), name="x"), layers.Dense(2, "softplus")])
    model.export(tmp_path, verbose=False)
    report = open_check(tmp_path / "saved_model.pb", ts.compile).run({}, {})
    assert report.agrees and report.reference == "TensorFlow"


def failure(path, kind="keras"):
    """What the converter's process would make of `path`, without starting TensorFlow again."""
    answer = converter_process._main(kind, path, path.parent)
    return str(from_tensorflow._failure(path, answer["step"], answer["error"]))


class Own(layers.Layer):
    def call(self, x):
        return x


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_model_s_python_is_never_run(tmp_path, suffix):
    path, witness = tmp_path / f"a.{suffix}", tmp_path / "ran"
    code = layers.Lambda(
        lambda x, name: open(name, "w").close() or x, arguments={"name": str(witness)}
    )
    for layer, what in (code, "a Lambda layer or other code"), (Own(), "its own 'Own'"):
        keras.Sequential([keras.Input((2,)), layer]).save(path)
        witness.unlink(missing_ok=True)
        assert f"has {what}, and a model's Python is never run" in failure(path)
        assert not witness.exists()


def test_what_tensorflow_cannot_load(tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.save_weights(path := tmp_path / "a.weights.h5")
    assert "at most weights" in failure(path)
    path.write_bytes(path.read_bytes()[:100])
    assert "TensorFlow cannot load" in failure(path)
    tf.saved_model.save(tf.Module(), tmp_path / "bare")
    assert "no signature" in failure(tmp_path / "bare", "saved_model")
    with pytest.raises(TypeError, match="model.save"):  # noqa: RUF043
        ts.compile(model)


def test_without_tensorflow(tmp_path, monkeypatch):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    monkeypatch.setattr(from_tensorflow, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="is a SavedModel, which needs the package tensorflow"):
        ts.compile(tmp_path)
