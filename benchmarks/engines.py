"""tensorsmith and its peers behind one interface. Each is imported only where it is timed."""

import subprocess
from collections.abc import Callable
from importlib import util
from pathlib import Path
from typing import Any

Feed = dict[str, Any]
# Loads a file for some number of threads, and gives a function that returns the first output.
Engine = Callable[[str, Feed, int], Callable[[], Any]]


def tensorsmith(path: str, feed: Feed, threads: int) -> Callable[[], Any]:
    import tensorsmith as ts

    module = ts.load_module(path, threads=threads)
    return lambda: next(iter(module.run(feed).values()))


def onnxruntime(path: str, feed: Feed, threads: int) -> Callable[[], Any]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)[0]


def openvino(path: str, feed: Feed, threads: int, precision: str = "f32") -> Callable[[], Any]:
    import openvino as ov

    core = ov.Core()
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def ncnn(path: str, feed: Feed, threads: int) -> Callable[[], Any]:
    import ncnn
    import numpy as np

    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = False
    net.load_param(f"{path}.param")
    net.load_model(f"{path}.bin")
    (images,) = feed.values()

    def infer(image: Any) -> Any:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return np.array(extractor.extract("out0")[1])

    return lambda: np.stack([infer(image) for image in images])


def convert_for_ncnn(model: Path, shape: tuple[int, ...]) -> Path:
    """Convert with pnnx, ncnn's own tool, next to `model`. Gives the path without its suffix."""
    spec = util.find_spec("pnnx")
    if spec is None or spec.origin is None:
        raise ImportError("timing ncnn needs the package pnnx")
    sizes = ",".join(map(str, shape))
    command = [Path(spec.origin).with_name("pnnx"), model.name, f"inputshape=[{sizes}]", "fp16=0"]
    subprocess.run(command, cwd=model.parent, capture_output=True, check=True)
    return model.with_suffix(".ncnn")


ENGINES: dict[str, Engine] = {
    "tensorsmith": tensorsmith,
    "ONNX Runtime": onnxruntime,
    "OpenVINO": openvino,
    "ncnn": ncnn,
}
