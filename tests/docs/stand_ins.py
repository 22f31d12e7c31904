"""What the samples take for granted: tiny files, variables, and the programs around fragments."""

import json
import shutil
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx.parser
from docs.pages import ROOT
from onnx import numpy_helper
from PIL import Image
from support import normal
from text.tiny import make_library, make_whisper, write_audio

import tensorsmith as ts
from tensorsmith import te

IMAGE = normal(1, 3, 224, 224)
IDS = np.array([[3, 1, 2]])


def onnx_model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def classifier():
    return onnx_model(
        """(float[1, 3, 224, 224] data) => (float[1, 8] logits) {
            filtered = Conv <strides = [32, 32]> (data, weight)
            pooled = GlobalMaxPool(filtered)
            logits = Flatten(pooled)
        }""",
        weight=normal(8, 3, 2, 2),
    )


def embedding():
    text = (
        "(int64[1, n] input_ids) => (float[1, n, 2] hidden) { hidden = Gather(table, input_ids) }"
    )
    return onnx_model(text, table=normal(128, 2))


def network():
    import torch

    return torch.nn.Linear(4, 2), torch.ones(3, 4)


def kernel(name, function, count):
    shape = (te.var("n"),)
    inputs = [te.placeholder(shape, name=f"x{at}") for at in range(count)]
    result = te.compute(shape, lambda i: function(*(x[i] for x in inputs)))
    return ts.build(te.create_schedule(result.op), [*inputs, result], name=name)


def _save_program(path):
    import torch

    model, example = network()
    torch.export.save(torch.export.export(model, (example,)), path)


def _save_mxnet(path):
    nodes = [
        {"op": "null", "name": "data", "inputs": []},
        {"op": "Pooling", "name": "pool", "attrs": {"global_pool": "True"}, "inputs": [[0, 0]]},
    ]
    Path(path).write_text(json.dumps({"nodes": nodes, "heads": [[1, 0]]}))
    weights = ROOT / "tests/frontends/mxnet/files/operators-0000.params"
    shutil.copy(weights, path.replace("symbol.json", "0000.params"))


def _tvm_client():
    import tvm_ffi

    ts.compile(classifier()).export_library("model.so", params="model.params")
    logits, weights = np.empty((1, 8), "float32"), Path("model.params").read_bytes()
    return {"tvm_ffi": tvm_ffi, "logits": logits, "params_bytes": weights}


def _text(text):
    return lambda path: Path(path).write_text(text)


def _each(names, make):
    return dict.fromkeys(names.split(), make)


# A file is made when a sample names it and it is not there.
FILES = {
    **_each("model.onnx resnet18.onnx detector.onnx reader.onnx", partial(onnx.save, classifier())),
    **_each("model.so resnet18.so", lambda path: ts.compile(classifier()).export_library(path)),
    **_each("cat.npy image.npy", lambda path: np.save(path, IMAGE)),
    "add.so": lambda path: kernel("add", lambda a, b: a + b, 2).export_library(path),
    "bert.onnx": partial(onnx.save, embedding()),
    "cat.jpg": lambda path: Image.new("RGB", (320, 240), "orange").save(path),
    "main.c": _text("int main(void) { return 0; }"),
    "model.pt2": _save_program,
    "my_operators.py": _text("PLUGINS = {'Twice': lambda x: x}"),
    "resnet-symbol.json": _save_mxnet,
    "samples.npy": lambda path: np.save(path, normal(2, 3, 224, 224)),
    "script.py": _text("import tvm\ntvm.create_schedule"),
    "sentence.npz": lambda path: np.savez(path, input_ids=IDS),
    "smol.so": make_library,
    "speech.wav": lambda path: write_audio(path, normal(16000) / 8),
    "whisper.so": make_whisper,
}

# For each page, the variables that a sample needs if it holds the given text.
VARIABLES = {
    "deployment": {
        'module["addone"]': lambda: {
            "module": kernel("addone", lambda x: x + 1, 1),
            "torch": import_module("torch"),
        },
        'params="model.params")': lambda: {"module": ts.compile(classifier())},
        'graph="graph.json"': lambda: {"module": ts.compile(classifier()), "image": IMAGE},
        "tvm_ffi.": _tvm_client,
    },
    "models": {"ids}": lambda: {"ids": IDS}, "x, weight": lambda: {"weight": normal(2, 3, 1, 1)}},
    "mxnet": {"image}": lambda: {"image": IMAGE}},
    "operators": {
        "[x, axes]": lambda: {
            "model": onnx_model(
                "(float[2] x, int64[1] axes) => (float[1] y) { y = ReduceSum(x, axes) }"
            ),
            "x": normal(2),
            "axes": np.array([0]),
        }
    },
    "pytorch": {"model.eval()": lambda: dict(zip(("model", "x"), network(), strict=True))},
}


_CPP = """#include <tensorsmith.hpp>
int main() {
SAMPLE
}"""
_C = """#include <tensorsmith.h>
static int fail(const char* message) { return puts(message), 1; }
int main(void) {
  float data[2][2] = {{3, 4}};
  const int64_t shape[] = {2};
  TSTensor x = {data[0], {TS_CPU, 0}, 1, {TS_FLOAT, 32, 1}, shape, NULL, 0}, y = x;
  y.data = data[1];
  TSValue in = {TS_TAG_TENSOR, 0, {.pointer = &x}}, out = {TS_TAG_TENSOR, 0, {.pointer = &y}};
  TSValue arguments[] = {in, in, out};
SAMPLE
  return data[1][1] != 8;
}"""
_RUST = "fn main() -> tensorsmith::Result<()> {\nSAMPLE\nOk(()) }"
_RUSTC = "rustc --edition 2021"
_CRATE = f"--crate-type rlib --crate-name tensorsmith '{ROOT}/bindings/rust/src/lib.rs'"

# For code in other languages: its file, what surrounds it, and the command that runs it.
PROGRAMS = {
    ("deployment", "c"): (
        "app.c",
        _C,
        "gcc app.c $(tensorsmith config --cflags --libs) && ./a.out",
    ),
    ("deployment", "cpp"): (
        "app.cpp",
        _CPP,
        "c++ -std=c++17 app.cpp $(tensorsmith config --cflags --libs) && ./a.out",
    ),
    ("deployment", "rust"): (
        "app.rs",
        _RUST,
        f"{_RUSTC} {_CRATE} && {_RUSTC} app.rs --extern tensorsmith -L . && ./app",
    ),
    ("getting-started", "cpp"): ("app.cpp", "SAMPLE", "true"),
    ("plugins", "cpp"): ("externs/clip.h", "SAMPLE", "true"),
}
