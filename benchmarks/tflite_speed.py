"""Keras's image classifiers as TensorFlow Lite files, float and int8, against LiteRT with XNNPACK.

The weights are seeded. Each file is compiled as it is, with its batch open, and runs one image.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from timing import Worker, median_seconds, print_table, serve, speed_up

SHAPE = (224, 224, 3)
FORMS = {"float32": "", "int8": "-int8"}


def write_files(name: str, folder: Path) -> None:
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None)
    images = np.random.default_rng(0).uniform(0, 255, (4, *SHAPE)).astype("float32")
    # Without statistics that fit the weights, the activations fade to nothing.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    model.export(folder / name, verbose=False)
    for form, suffix in FORMS.items():
        converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / name))
        if form == "int8":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: ([image[None]] for image in images)
            converter.inference_input_type = converter.inference_output_type = tf.int8
        (folder / f"{name}{suffix}.tflite").write_bytes(converter.convert())


@cache
def loaded(path: str, form: str, threads: int) -> Callable[[], Any]:
    image = np.random.default_rng(1).integers(0, 128, (1, *SHAPE)).astype(form)
    if path.endswith(".so"):
        import tensorsmith as ts

        module = ts.load_module(path, threads=threads)
        return lambda: module(image)
    from ai_edge_litert.interpreter import Interpreter

    peer = Interpreter(path, num_threads=threads)
    peer.allocate_tensors()
    given, result = peer.get_input_details()[0]["index"], peer.get_output_details()[0]["index"]

    def call() -> Any:
        peer.set_tensor(given, image)
        peer.invoke()
        return peer.get_tensor(result)

    return call


def measure(name: str, options: argparse.Namespace, folder: Path) -> Iterator[list[Any]]:
    import tensorsmith as ts

    if not (folder / f"{name}-int8.tflite").exists():
        write_files(name, folder)
    for form, suffix in FORMS.items():
        files = [folder / f"{name}{suffix}.{kind}" for kind in ("so", "tflite")]
        if not files[0].exists():
            ts.compile(files[1]).export_library(files[0])
        for threads in options.threads:
            times: list[list[float]] = [[], []]
            with Worker(__file__, threads) as ours, Worker(__file__, threads) as theirs:
                for _ in range(options.rounds):
                    for worker, file, seconds in zip((ours, theirs), files, times, strict=True):
                        seconds.append(worker.ask(path=str(file), form=form, threads=threads))
            medians = (f"{statistics.median(one) * 1e3:.2f}" for one in times)
            yield [name, form, threads, *medians, f"{speed_up(*times):.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["MobileNetV2", "EfficientNetB0"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keep the files here, and use those there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.folder or scratch)
        folder.mkdir(parents=True, exist_ok=True)
        rows = (row for name in options.models for row in measure(name, options, folder))
        print_table(["Model", "Form", "Threads", "Our ms", "LiteRT's ms", "Speed-up"], rows)


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        serve(lambda **setting: median_seconds(loaded(**setting), 0.2))
    else:
        main()
