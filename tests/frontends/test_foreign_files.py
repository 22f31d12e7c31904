"""A file that we do not read gets a message that says what it is and what to do."""

import gzip
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import tensorsmith as ts


def archive(*members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name in members:
            file.writestr(name, "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("forest.sav", pickle.dumps({}, 5), "a pickle.*skl2onnx"),
        ("a.pth", archive("a/data.pkl"), "a PyTorch checkpoint.*torch.export.save"),
        ("a.pt", archive("a/data.pkl", "a/constants.pkl"), "TorchScript"),
        ("a.task", archive("hands.tflite"), "MediaPipe.*unpack it"),
        ("a.zip", archive("config.json", "model.weights.h5"), "the suffix .keras"),
        ("a.zip", archive("a")[:20], "a ZIP archive"),
        ("a.onnx.gz", gzip.compress(b""), "gzip; unpack"),
        ("a.safetensors", safetensors.numpy.save({"w": np.ones(1)}), "no graph; pass the folder"),
        ("config.json", b'{"architectures": []}', "Hugging Face configuration; pass its folder"),
        ("model.json", json.dumps({"format": "graph-model"}).encode(), "TensorFlow.js"),
        ("model.json", b'{"learner":{}}', "XGBoost.*onnxmltools"),
        ("model.txt", b"tree\nversion=v4", "LightGBM"),
        ("frozen.pb", b"\n\x0b\n\x01x", "frozen graph.*from_frozen_graph"),
        ("a.ort", b"\x14\0\0\0ORTM", "ONNX Runtime's own format"),
        ("a.mlmodel", b"\x08\x04", "Core ML"),
        ("a.tflite", b"<!DOCTYPE html>", "not a TensorFlow Lite model: it is a web page"),
        ("a.tflite", b"", "it is empty"),
        ("a.h5", b"version https://git-lfs", "not a Keras model: it is a Git LFS pointer"),
        ("a.keras", archive("config.json")[:40], "cut short or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_is_named_for_what_it_is(tmp_path, name, contents, message):
    (path := tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        ts.compile(path)


def test_a_folder_points_to_the_model_in_it(tmp_path):
    (tmp_path / "net.tflite").touch()
    with pytest.raises(OSError, match=r"is a folder .* such as .*net\.tflite"):
        ts.compile(tmp_path)
