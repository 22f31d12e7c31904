"""The time and memory of `tensorsmith compile`, for a model that is new and for one that changed.

python benchmarks/compile_time.py [NAME...] [--against CHECKOUT] [--rounds N]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
from models import MODELS, Downloaded, Model
from onnx import helper, numpy_helper
from timing import print_table

VOICES = {
    "piper": Downloaded(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "kokoro": Downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
NETWORKS = {"resnet18": ["--shape", "data=1,3,224,224"], "minilm": [], "text_reader": []}


def other_weights(model):
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor) * 0.9, tensor.name)
            )


def other_layer(model):
    """A Tanh follows the product in the middle of the model."""
    places = [at for at, node in enumerate(model.graph.node) if node.op_type in ("Conv", "MatMul")]
    node = model.graph.node[at := places[len(places) // 2]]
    result, node.output[0] = node.output[0], "before the new layer"
    model.graph.node.insert(at + 1, helper.make_node("Tanh", node.output[:1], [result]))


def compile_once(checkout, arguments, folder):
    """The seconds, and the most bytes that the command and its children held together."""
    settings = {"PYTHONPATH": str(checkout / "src"), "TENSORSMITH_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "tensorsmith", "compile", "-q", *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([*command, "-o", folder / "model.so"], env=os.environ | settings)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(one.memory_info().rss - one.memory_info().shared for one in tree))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak


def rows(name, checkouts, rounds, folder):
    path = (MODELS.get(name) or Model(name, "", VOICES[name], dict)).path()
    files = {"empty cache": path}
    for change in (other_weights, other_layer) if name in NETWORKS else ():
        change(model := onnx.load(path))
        onnx.save(model, changed := folder / f"{change.__name__}.onnx")
        files[change.__name__.replace("_", " ")] = changed
    found = {case: [] for case in files}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=folder) as homes:
            for case, file in files.items():
                for at, checkout in enumerate(checkouts):
                    (home := Path(homes, str(at))).mkdir(exist_ok=True)
                    found[case] += compile_once(checkout, [file, *NETWORKS.get(name, ())], home)
    for case, figures in found.items():
        ours, peak, *other = np.reshape(figures, (rounds, -1)).T
        row = [name, case, f"{path.stat().st_size / 1e6:.0f}", f"{peak.max() / 1e6:.0f}"]
        row += [f"{np.median(seconds):.1f}" for seconds in (ours, *other[:1])]
        yield row + [f"{np.median(theirs / ours):.1f}x" for theirs in other[:1]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*NETWORKS, *VOICES])
    parser.add_argument("--against", type=Path, help="another checkout, to take turns with")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *filter(None, [options.against])]
    columns = ["Model", "Case", "File, MB", "Peak, MB", "Seconds"]
    columns += ["The other's", "Ratio"] if options.against else []
    with tempfile.TemporaryDirectory() as folder:
        each = (rows(name, checkouts, options.rounds, Path(folder)) for name in options.models)
        print_table(columns, (row for some in each for row in some))


if __name__ == "__main__":
    main()
