"""Runs TensorFlow's converter, in a process of its own: it is noisy, and aborts on some models.

The arguments are "keras" or "saved_model", the model and a folder. The folder gets `model.tflite`,
and `answer.json` with the names of inputs and outputs, or else with the step that failed and why.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

SIGNATURE = "serving_default"


def load_keras(path: Path) -> Any:
    """Safe mode refuses the code that a file can hold."""
    import keras

    return keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)


def keras_names(model: Any) -> tuple[list[str], list[str]]:
    """Those of the inputs, and of the outputs: their keys, or else the names of their layers."""
    import keras

    outputs = [x._keras_history.operation.name for x in model.outputs]
    if isinstance(model, keras.Sequential) or len(set(outputs)) < len(outputs):
        outputs = [f"output_{at}" for at in range(len(outputs))] if outputs[1:] else outputs
    elif isinstance(model.output, dict) and len(model.output) == len(outputs):
        outputs = sorted(model.output)
    return [x.name for x in model.inputs], outputs


def call_keras(model: Any, inputs: Any) -> list[Any]:
    import keras

    structure = getattr(model, "_functional", model).input
    results = model(keras.tree.pack_sequence_as(structure, list(inputs)), training=False)
    return list(keras.tree.flatten(results))


def _export(model: Any, folder: Path) -> None:
    """TensorFlow changes names and sorts by them, so it gets numbers."""
    import keras
    import tensorflow as tf

    def serve(*inputs: Any) -> dict[str, Any]:
        return {f"y{at:04}": y for at, y in enumerate(call_keras(model, inputs))}

    specs = [tf.TensorSpec(x.shape, x.dtype, f"x{at:04}") for at, x in enumerate(model.inputs)]
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(SIGNATURE, serve, specs)
    archive.write_out(str(folder))


def _convert(folder: Path, keys: list[str]) -> bytes:
    import tensorflow as tf
    from tensorflow.lite.python.lite import TFLiteSavedModelConverterV2

    def converted(*, lowers_lists: bool) -> bytes:
        # `from_saved_model` would first revive the objects, and fails on an optimiser of Keras 2.
        converter = TFLiteSavedModelConverterV2(str(folder), {"serve"}, keys)
        # With these, it leaves what it lacks in the file, and our reader names all that we lack.
        converter.allow_custom_ops = True
        converter.target_spec.supported_ops = {
            tf.lite.OpsSet.TFLITE_BUILTINS,
            tf.lite.OpsSet.SELECT_TF_OPS,
        }
        converter._experimental_lower_tensor_list_ops = lowers_lists
        return bytes(converter.convert())

    try:
        return converted(lowers_lists=True)
    except Exception as error:
        # It cannot lower the lists of a recurrent layer whose batch is open.
        if "TensorList" not in str(error):
            raise
        return converted(lowers_lists=False)


def _signature_keys(folder: Path) -> list[str]:
    """Keras writes its one function under two keys."""
    from tensorflow.python.saved_model.loader_impl import parse_saved_model

    graphs = parse_saved_model(str(folder)).meta_graphs
    served = [graph for graph in graphs if "serve" in graph.meta_info_def.tags]
    keys = sorted(key for graph in served[:1] for key in graph.signature_def if key[:2] != "__")
    if not keys:
        raise ValueError("it has no signature to serve; save it again with `signatures=`")
    return [SIGNATURE] if keys == ["serve", SIGNATURE] else keys


def _main(kind: str, path: Path, folder: Path) -> dict[str, Any]:
    answer: dict[str, Any] = {"step": "load"}
    try:
        if kind == "keras":
            model = load_keras(path)
            answer |= {"step": "convert"}
            answer |= {"names": keras_names(model)}
            _export(model, path := folder / "saved")
        keys = _signature_keys(path)
        answer |= {"step": "convert"}
        (folder / "model.tflite").write_bytes(_convert(path, keys))
    except Exception as error:
        answer["error"] = str(error) or type(error).__name__
    return answer


if __name__ == "__main__":
    _kind, _path, _folder = sys.argv[1:]
    Path(_folder, "answer.json").write_text(json.dumps(_main(_kind, Path(_path), Path(_folder))))
