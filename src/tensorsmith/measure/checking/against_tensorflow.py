"""Checks a Keras model against Keras, and a SavedModel against TensorFlow."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorsmith.frontends.tensorflow.converter_process import call_keras, keras_names, load_keras
from tensorsmith.frontends.tensorflow.from_tensorflow import convert, saved_model_folder
from tensorsmith.frontends.tflite.from_tflite import signature_keys, typed_input
from tensorsmith.measure.checking.against_litert import entry_signature, table_lengths
from tensorsmith.measure.checking.output_check import OutputCheck
from tensorsmith.measure.comparison import Arrays
from tensorsmith.runtime.module import Module


class _ConvertedCheck(OutputCheck):
    """The reference runs the model as it was saved, so the conversion is checked too."""

    kind: str

    def __init__(
        self, path: Path, build: Callable[[Any], Module], library: Module | None = None
    ) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
        self._model = convert(path, self.kind)
        super().__init__(path, lambda _: build(self._model), library)

    def index_limits(self) -> Mapping[str, int]:
        return table_lengths(self._model)

    def expected(self, inputs: Arrays) -> Arrays:
        tensors = entry_signature(self._model).inputs
        if absent := tensors.keys() - inputs.keys():
            raise self.missing(min(absent))
        results = self._call({name: typed_input(x, inputs[name]) for name, x in tensors.items()})
        return {name: np.asarray(x) for name, x in results.items()}

    @abstractmethod
    def _call(self, inputs: Arrays) -> Mapping[str, Any]:
        """On a model that is loaded anew, since a call may change its variables."""


class KerasCheck(_ConvertedCheck):
    reference, kind = "Keras", "keras"

    def _call(self, inputs: Arrays) -> Mapping[str, Any]:
        os.environ.setdefault("KERAS_BACKEND", "tensorflow")
        import keras

        model = load_keras(self.path)
        input_names, output_names = keras_names(model)
        results = call_keras(model, (keras.ops.convert_to_tensor(inputs[x]) for x in input_names))
        return dict(zip(output_names, map(keras.ops.convert_to_numpy, results), strict=True))


class SavedModelCheck(_ConvertedCheck):
    reference, kind = "TensorFlow", "saved_model"

    def _call(self, inputs: Arrays) -> Mapping[str, Any]:
        import tensorflow as tf

        tf.get_logger().setLevel("ERROR")
        # A session revives no objects, and so also takes what older versions wrote.
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            folder, key = str(saved_model_folder(self.path)), signature_keys(self._model)[0]
            signature = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def[key]
            feed = {signature.inputs[name].name: x for name, x in inputs.items()}
            return dict(session.run({name: y.name for name, y in signature.outputs.items()}, feed))
