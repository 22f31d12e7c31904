"""Says of a model that we do not read what it is, and how to get one that we do."""

from __future__ import annotations

import os
import re
import zipfile
from pathlib import Path

from tensorsmith.common.errors import FileError, ModelError
from tensorsmith.common.files import identify, open_file

_SOURCE = "compile the model that it was made from"
_TORCH = "load it in PyTorch, and pass the module to ts.compile or save it with torch.export.save"
_CLASSICAL = "convert it to ONNX with onnxmltools"
_UNPACK = "unpack it, and compile the model inside"
_FOLDER = "pass the folder that has it and the model's config.json"
_TFJS = "convert it to Keras with tensorflowjs_converter, or " + _SOURCE
_FROZEN = "convert it with tf.compat.v1.lite.TFLiteConverter.from_frozen_graph, or with tf2onnx"
_PICKLE = (
    "a pickle, such as a PyTorch checkpoint or a scikit-learn model, and can run code when loaded",
    "load it yourself, and export it with torch.export, or to ONNX with skl2onnx or onnxmltools",
)

# A pattern for the first bytes, what such a file is, and what to do.
_BY_CONTENTS = {
    rb"\x80[\x02-\x05]": _PICKLE,
    rb'.{5}\0\0\0\{"': ("a safetensors file, which holds weights but no graph", _FOLDER),
    rb".{4}ORTM": ("in ONNX Runtime's own format", _SOURCE),
    rb".{4}ET\d\d": ("an ExecuTorch program", _SOURCE),
    rb"LITERTLM": ("a LiteRT-LM bundle", _SOURCE),
    rb"lmgg|fmgg|tjgg": ("a GGML file, of the format before GGUF", _SOURCE),
    rb"7767517\s": ("an ncnn model", _SOURCE),
    rb"CBM1": ("a CatBoost model", 'save it with format="onnx"'),
    rb"tree\r?\nversion=": ("a LightGBM model", _CLASSICAL),
    rb'binf|\{(\s*"|L.{8})(learner|Config)': ("an XGBoost model", _CLASSICAL),
    rb'\{.*"(modelTopology|(graph|layers)-model)"': ("a TensorFlow.js model", _TFJS),
    rb'\{.*"class_name"': ("a Keras model without its weights", "write it with `model.save`"),
    rb'\{.*"(architectures|model_type)"': ("a Hugging Face configuration", "pass its folder"),
    rb"<\?xml.*<net ": ("an OpenVINO model", _SOURCE),
    rb"\x1f\x8b": ("compressed with gzip", _UNPACK),
    rb".{257}ustar": ("a tar archive", _UNPACK),
}
# A pattern for the name of a member.
_BY_MEMBER = {
    r"/archive_format$": ("an exported PyTorch program", "give it the suffix .pt2"),
    r"/constants\.pkl$": ("TorchScript, which torch.export does not take", _SOURCE),
    r"/data\.pkl$": ("a PyTorch checkpoint, which holds weights but no graph", _TORCH),
    r"^model\.weights\.h5$": ("a Keras model", "give it the suffix .keras"),
    r"\.tflite$|^TF_LITE": ("a bundle of TensorFlow Lite models, as MediaPipe has", _UNPACK),
    r"\.npy$": ("an .npz file, which holds arrays but no graph", "pass inputs with --input"),
    r"": ("a ZIP archive, or a PyTorch checkpoint or the like that is cut short", _UNPACK),
}
_BY_SUFFIXES = {
    ".mlmodel .mlpackage .mlmodelc": ("a Core ML model", _SOURCE),
    ".engine .plan .trt": ("a TensorRT engine", _SOURCE),
    ".dlc .hef .mnn .rknn": ("a model for another runtime or for an accelerator", _SOURCE),
    ".caffemodel .prototxt": ("a Caffe model", "convert it to ONNX"),
    ".cfg .weights": ("a Darknet model", "convert it to ONNX"),
    ".pdiparams .pdmodel .pdparams": ("a PaddlePaddle model", "convert it with paddle2onnx"),
    ".joblib .pickle .pkl": _PICKLE,
    ".msgpack": ("a Flax checkpoint, which holds weights but no graph", "export it with jax2tf"),
    ".ckpt .data-00000-of-00001 .index .meta": (
        "a TensorFlow checkpoint",
        "restore it in TensorFlow, and write a SavedModel",
    ),
}
FOREIGN_SUFFIXES = {suffix: row for all_, row in _BY_SUFFIXES.items() for suffix in all_.split()}
_MAGIC = {".keras": b"PK\x03\x04", ".h5": b"\x89HDF", ".hdf5": b"\x89HDF"}
_LISTED = (".onnx", ".pt2", ".tflite", ".keras", ".h5", ".gguf", ".params")


def refuse_foreign(path: Path, head: bytes, expected: str) -> None:
    """`head` is how the file starts, and `expected` the format that its name suggests."""
    suffix = path.suffix.lower()
    if found := _recognise(path, head, expected):
        raise ModelError(f"{path} cannot be compiled: it is {found[0]}", hint=found[1])
    if os.path.isdir(path):
        inside = sorted(one.name for one in path.glob("*") if one.suffix.lower() in _LISTED)
        hint = f"name the model in it, such as {path / inside[0]}" if inside else None
        raise FileError(
            f"{path} cannot be compiled: it is a folder with no config.json or saved_model.pb",
            hint=hint,
        )
    if not head.startswith(_MAGIC.get(suffix, b"")):
        kind = identify(head) if head else "empty"
        raise ModelError(f"{path} is not a Keras model" + (f": it is {kind}" if kind else ""))
    if suffix == ".keras" and not zipfile.is_zipfile(path):
        raise ModelError(f"{path} is cut short or damaged", hint="download or save it again")


def _recognise(path: Path, head: bytes, expected: str) -> tuple[str, str] | None:
    suffix = path.suffix.lower()
    if head.startswith(b"PK\x03\x04") and expected not in ("torch", "keras"):
        names = _members(path)
        return next(row for key, row in _BY_MEMBER.items() if any(re.search(key, x) for x in names))
    for pattern, row in _BY_CONTENTS.items():
        if re.match(pattern, head, re.DOTALL):
            return row
    if head.startswith(b"\x89HDF") and expected != "keras":
        return "an HDF5 file, such as a Keras model", "give it the suffix .h5"
    # ONNX starts with a number, and TensorFlow's graph with a node.
    if suffix in (".pb", ".pbtxt") and head.startswith((b"\n", b"node")):
        return "a frozen graph of TensorFlow 1", _FROZEN
    return FOREIGN_SUFFIXES.get(suffix)


def _members(path: Path) -> list[str]:
    with open_file(path) as file:
        try:
            return ["", *zipfile.ZipFile(file).namelist()]
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
            return [""]
