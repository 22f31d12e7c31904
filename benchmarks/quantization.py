"""Int8 models against our float32 and the peers' int8: size, error and speed.

Each engine has its own quantiser. Classifiers are calibrated on the same crops of photographs, and
judged on other crops. MiniLM has no calibration, and the peers run its published int8 file.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import compare
import numpy as np
from engines import ENGINES, Feed
from models import MODELS
from photos import crops
from timing import Worker, print_table, speed_up

import tensorsmith as ts
from tensorsmith.quantize import quantize

FLOAT, PEERS = "float32", ("ONNX Runtime", "OpenVINO")
# The engine and the file of each contender.
CONTENDERS = {
    FLOAT: ("tensorsmith", "float32.so"),
    "int8": ("tensorsmith", "int8.so"),
    "ONNX Runtime": ("ONNX Runtime", "qdq.onnx"),
    "OpenVINO": ("OpenVINO", "nncf.xml"),
    "ONNX Runtime's file, compiled": ("tensorsmith", "qdq.so"),
}
Results = Callable[[str, Path], np.ndarray]


def quantize_for_onnx_runtime(model: Path, images: np.ndarray, destination: Path) -> None:
    """Its fastest form on x86. Without VNNI it saturates unless the weights keep to 7 bits."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = ({"data": image[None]} for image in images)

        def get_next(self) -> Any:
            return next(self.batches, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        model, destination, Reader(), per_channel=True, reduce_range=True, activation_type=unsigned
    )


def quantize_for_openvino(model: Path, images: np.ndarray, folder: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # No telemetry.
    import nncf
    import openvino as ov

    data = nncf.Dataset([image[None] for image in images])
    quantized = nncf.quantize(ov.Core().read_model(model), data, subset_size=len(images))
    ov.save_model(quantized, folder / "nncf.xml", compress_to_fp16=False)


def classifier(name: str, folder: Path) -> tuple[Feed, Results]:
    """Quantises it in each way. Gives an input, and a function for an engine's scores."""
    calibration, trials, model = crops(20, seed=0), crops(40, seed=1), folder / "model.onnx"
    feed = {"data": trials[:1].copy()}
    compare.pin_sizes(MODELS[name].path(), feed, model)
    quantize(model, calibration).module.export_library(folder / "int8.so")
    quantize_for_onnx_runtime(model, calibration, folder / "qdq.onnx")
    quantize_for_openvino(model, calibration, folder)

    def scores(engine: str, file: Path) -> np.ndarray:
        call, results = ENGINES[engine](str(file), feed, 1), []
        for feed["data"][0] in trials:
            results.append(call()[0].copy())
        return np.array(results)

    return feed, scores


def embedder(name: str, folder: Path) -> tuple[Feed, Results]:
    """The same for sentences of Python's manual, whose tokens' states are averaged."""
    from transformers import AutoTokenizer

    feed, tokenizer = (
        MODELS[name].inputs(length=128),
        AutoTokenizer.from_pretrained(MODELS[name].weights),
    )
    compare.pin_sizes(MODELS[name].path(), feed, folder / "model.onnx")
    compare.pin_sizes(MODELS[f"{name}_int8"].path(), feed, folder / "qdq.onnx")
    quantize(folder / "model.onnx").module.export_library(folder / "int8.so")
    sentences = " ".join(topics["types"].split()).split(". ")[:100]
    tokens = tokenizer(sentences, padding="max_length", max_length=128, truncation=True)

    def embeddings(engine: str, file: Path) -> np.ndarray:
        call, results = ENGINES[engine](str(file), feed, 2), []
        for at in range(len(sentences)):
            for key, array in feed.items():
                array[0] = tokens[key][at]
            results.append(feed["attention_mask"][0] @ call()[0])
        return results / np.linalg.norm(results, axis=1, keepdims=True)

    return feed, embeddings


def file_of(label: str, folder: Path) -> Path:
    path = folder / CONTENDERS[label][1]
    return path if path.exists() else folder / "qdq.onnx"


def prepare(name: str, folder: Path) -> None:
    """Write each contender's file, and a record of its size and accuracy."""
    is_text = f"{name}_int8" in MODELS
    feed, results = (embedder if is_text else classifier)(name, folder)
    ts.compile(folder / "model.onnx").export_library(folder / "float32.so")
    ts.compile(folder / "qdq.onnx").export_library(folder / "qdq.so")
    expected, record = results("tensorsmith", file_of(FLOAT, folder)), {}

    def best(found: np.ndarray) -> np.ndarray:
        """A photograph's class, or the three sentences that are nearest to one, in order."""
        return np.argsort(-found @ found.T)[:, 1:4] if is_text else found.argmax(1)

    for label, (engine, _) in CONTENDERS.items():
        found = results(engine, file := file_of(label, folder))
        size = (file.with_suffix(".bin") if file.suffix == ".xml" else file).stat().st_size
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
        record[label] = [
            f"{size / (folder / 'model.onnx').stat().st_size:.2f}",
            f"{np.mean(np.sum(found * expected, 1) / lengths):.4f}",
            f"{np.mean(best(found) == best(expected)):.0%}",
        ]
    np.savez(folder / "feed.npz", **feed)
    np.save(folder / "expected.npy", ENGINES["tensorsmith"](str(file_of(FLOAT, folder)), feed, 1)())
    (folder / "record.json").write_text(json.dumps(record))


def measure(name: str, options: argparse.Namespace, folder: Path) -> Iterator[list[Any]]:
    record = json.loads((folder / "record.json").read_text())
    setting = {"folder": str(folder), "threads": options.threads, "seconds": options.seconds}
    times: dict[str, list[float]] = {label: [] for label in CONTENDERS}
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(compare.__file__, options.threads)) for _ in times]
        for _ in range(options.rounds):
            for worker, (label, (engine, _)) in zip(workers, CONTENDERS.items(), strict=True):
                answer = worker.ask(engine=engine, path=str(file_of(label, folder)), **setting)
                times[label].append(answer["seconds"])
    for label, ours in times.items():
        gains = speed_up(ours, times[FLOAT]), min(speed_up(ours, times[peer]) for peer in PEERS)
        ratios = (f"{gain:.2f}x" for gain in gains)
        yield [name, label, *record[label], f"{statistics.median(ours) * 1e3:.1f}", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenet_v2", "minilm"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.25, help="of timing in each round")
    parser.add_argument("--folder", type=Path, help="keep the files here, and use those there")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(options.folder or scratch, name) for name in options.models}
        for name, folder in folders.items():
            if not (folder / "record.json").exists():
                folder.mkdir(parents=True, exist_ok=True)
                prepare(name, folder)
        accuracy = ["File over the model's", "Cosine", "Same class or neighbours"]
        speed = ["ms", "Over our float32", "Over the faster peer"]
        rows = (row for name, folder in folders.items() for row in measure(name, options, folder))
        print_table(["Model", "Form", *accuracy, *speed], rows)


if __name__ == "__main__":
    main()
