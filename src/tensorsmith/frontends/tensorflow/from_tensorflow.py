"""Has TensorFlow convert a Keras model or a SavedModel into a TensorFlow Lite model."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tensorsmith.common.errors import Error, MissingPackageError, ModelError, UnsupportedError
from tensorsmith.common.files import StrPath, open_file
from tensorsmith.frontends.tensorflow import converter_process
from tensorsmith.frontends.tflite.model_file import Model, Tensor, parse_tflite

_LONGEST_MESSAGE = 400
_EXPORT = "load it in your own program, and compile the folder that `model.export` writes"
_OWN_CODE = re.compile(r"safe.mode|unsafe.deserial|Could not locate|Unknown (layer|activ|object)")


def convert(model: StrPath, kind: str) -> Model:
    """`kind` is "keras" or "saved_model"."""
    path = Path(model)
    for file in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
        open_file(file).close()  # so that no output replaces it
    if find_spec("tensorflow") is None:
        what = "a Keras model" if kind == "keras" else "a SavedModel"
        raise MissingPackageError(f"{path} is {what}, which", "tensorflow", extra="tensorflow")
    with tempfile.TemporaryDirectory(prefix="tensorsmith-") as folder:
        source = saved_model_folder(path) if kind == "saved_model" else path
        # -P keeps the files beside the script from hiding TensorFlow's.
        script = converter_process.__file__
        command = [sys.executable, "-P", script, kind, str(source.absolute()), folder]
        settings = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "", "TMPDIR": folder}
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, check=False)
        if not (written := Path(folder, "answer.json")).exists():
            said = _brief(done.stderr.decode(errors="replace")[-_LONGEST_MESSAGE:])
            raise UnsupportedError(f"TensorFlow's converter stopped on {path}: {said}")
        answer = json.loads(written.read_text())
        if "error" in answer:
            raise _failure(path, answer["step"], answer["error"])
        converted = parse_tflite(Path(folder, "model.tflite").read_bytes())
    return _named(converted, *answer["names"]) if kind == "keras" else converted


def saved_model_folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _brief(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_MESSAGE]


def _failure(path: Path, step: str, said: str) -> Error:
    if step == "convert":
        # Each error of the converter comes with its place in the graph and in Python.
        errors = re.findall(r"error: (?!loc\()(.*)", said)
        return UnsupportedError(
            f"TensorFlow cannot convert {path}: {_brief(''.join(errors[:1]) or said)}"
        )
    if found := _OWN_CODE.search(said):
        name = re.search(r"'([\w.>]+)'", said[found.end() :]) if "safe" not in found[0] else None
        what = f"its own {name[1]!r}" if name else "a Lambda layer or other code"
        return UnsupportedError(
            f"{path} has {what}, and a model's Python is never run", hint=_EXPORT
        )
    if "No model config" in said:
        hint = "build the model, load these, and write it all with `model.save`"
        return ModelError(
            f"{path} is an HDF5 file with at most weights, not a Keras model", hint=hint
        )
    older = "if Keras 2 wrote it, load it with tf_keras, and compile what `model.export` writes"
    is_older = path.suffix.lower() in (".h5", ".hdf5") and "Unable to" not in said
    cause = f"TensorFlow cannot load {path}: {_brief(said)}"
    return ModelError(cause, hint=older if is_older else None)


def _named(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> Model:
    def renamed(tensors: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
        return {names[int(key[1:])]: tensors[key] for key in sorted(tensors)}

    signatures = {
        key: replace(one, inputs=renamed(one.inputs, inputs), outputs=renamed(one.outputs, outputs))
        for key, one in model.signatures.items()
    }
    return replace(model, signatures=signatures, shares_batch=True)
