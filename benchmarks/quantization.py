"""Int8 classifiers against our float32 and ONNX Runtime's int8: size, error and speed.

All are calibrated on the same crops of photographs, and judged on other crops.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import compare
import numpy as np
from engines import ENGINES
from timing import Worker, print_table, speed_up

FLOAT, PEER = "float32", "ONNX Runtime's int8"
# The engine and the file of each contender.
CONTENDERS = {
    FLOAT: ("tensorsmith", "float32.so"),
    "int8": ("tensorsmith", "int8.so"),
    "mixed": ("tensorsmith", "mixed.so"),
    PEER: ("ONNX Runtime", "qdq.onnx"),
    "its file, compiled": ("tensorsmith", "qdq.so"),
}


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


def prepare(name: str, folder: Path) -> None:
    """Write each contender's file, and a record of its size and accuracy."""
    from models import MODELS
    from photos import crops

    import tensorsmith as ts
    from tensorsmith.quantize import quantize

    calibration, trials, model = crops(20, seed=0), crops(40, seed=1), folder / "model.onnx"
    feed = {"data": trials[:1].copy()}
    compare.pin_sizes(MODELS[name].path(), feed, model)
    ts.compile(model).export_library(folder / "float32.so")
    for label in ("int8", "mixed"):
        result = quantize(model, calibration, mixed=label == "mixed")
        result.module.export_library(folder / f"{label}.so")
        print(f"{name}, {label}:\n{result.report}\n", flush=True)
    quantize_for_onnx_runtime(model, calibration, folder / "qdq.onnx")
    ts.compile(folder / "qdq.onnx").export_library(folder / "qdq.so")

    def scores(engine: str, file: str) -> np.ndarray:
        call, results = ENGINES[engine](str(folder / file), feed, 1), []
        for feed["data"][0] in trials:
            results.append(call()[0])
        return np.array(results)

    expected, record = scores(*CONTENDERS[FLOAT]), {}
    for label, (engine, file) in CONTENDERS.items():
        found = scores(engine, file)
        record[label] = [
            f"{(folder / file).stat().st_size / result.report.weight_bytes['float32']:.2f}",
            f"{np.linalg.norm(found - expected) / np.linalg.norm(expected):.1%}",
            f"{np.mean(found.argmax(1) == expected.argmax(1)):.0%}",
        ]
    np.savez(folder / "feed.npz", **feed)
    np.save(folder / "expected.npy", expected[-1:])
    (folder / "record.json").write_text(json.dumps(record))


def measure(name: str, options: argparse.Namespace, folder: Path) -> Iterator[list[Any]]:
    record = json.loads((folder / "record.json").read_text())
    setting = {"folder": str(folder), "threads": options.threads, "seconds": options.seconds}
    times: dict[str, list[float]] = {label: [] for label in CONTENDERS}
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(compare.__file__, options.threads)) for _ in times]
        for _ in range(options.rounds):
            for worker, (label, (engine, file)) in zip(workers, CONTENDERS.items(), strict=True):
                answer = worker.ask(engine=engine, path=str(folder / file), **setting)
                times[label].append(answer["seconds"])
    for label, ours in times.items():
        ratios = (f"{speed_up(ours, times[other]):.2f}x" for other in (FLOAT, PEER))
        yield [name, label, *record[label], f"{statistics.median(ours) * 1e3:.1f}", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50"], help="image classifiers")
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
        accuracy = ["File over float32 weights", "Error", "Same class"]
        speed = ["ms", "Over our float32", "Over ONNX Runtime's int8"]
        rows = (row for name, folder in folders.items() for row in measure(name, options, folder))
        print_table(["Model", "Form", *accuracy, *speed], rows)


if __name__ == "__main__":
    main()
