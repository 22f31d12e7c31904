"""Shows how compile time and memory grow with the number of nodes, or with the weights.

python benchmarks/compile_scale.py                 # 1,000 and 10,000 nodes
python benchmarks/compile_scale.py --gigabytes 2.2 # few nodes and large weights
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

NODES_PER_LAYER = 10


def layer_weights(layer, width):
    weight = np.random.default_rng(layer).random((width, width), np.float32)
    return (weight - 0.5) / np.float32(width**0.5)


def write_model(folder, layers, width):
    """Residual layers with an open batch size and shape arithmetic, as exporters write them."""
    nodes, tensors = [], []
    with (folder / "weights.bin").open("wb") as file:
        for n in range(layers):
            tensor = onnx.TensorProto(name=f"w{n}", dims=[width, width], data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights.bin")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            layer_weights(n, width).tofile(file)
            tensors.append(tensor)
            steps = [
                ("MatMul", [f"x{n}", f"w{n}"], f"a{n}"),
                ("Tanh", [f"a{n}"], f"b{n}"),
                ("Shape", [f"b{n}"], f"shape{n}"),
                ("Gather", [f"shape{n}", "first"], f"batch{n}"),
                ("Concat", [f"batch{n}", "heads"], f"split{n}"),
                ("Reshape", [f"b{n}", f"split{n}"], f"c{n}"),
                ("Softmax", [f"c{n}"], f"d{n}"),
                ("Reshape", [f"d{n}", f"shape{n}"], f"e{n}"),
                ("Mul", [f"e{n}", f"b{n}"], f"f{n}"),
                ("Add", [f"x{n}", f"f{n}"], f"x{n + 1}"),
            ]
            for op, inputs, output in steps:
                attributes = {"axis": 0} if op == "Concat" else {}
                nodes.append(helper.make_node(op, inputs, [output], **attributes))
    tensors.append(numpy_helper.from_array(np.int64([0]), "first"))
    tensors.append(numpy_helper.from_array(np.int64([-1, 16]), "heads"))
    x, y = (helper.make_tensor_value_info(f"x{n}", 1, ["batch", width]) for n in (0, layers))
    graph = helper.make_graph(nodes, "layers", [x], [y], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def expected(x, layers):
    for n in range(layers):
        b = np.tanh(x @ layer_weights(n, x.shape[1]))
        powers = np.exp(b.reshape(len(x), -1, 16))
        x = x + (powers / powers.sum(-1, keepdims=True)).reshape(x.shape) * b
    return x


def _compile_and_run(folder, layers, width):
    os.environ["TENSORSMITH_CACHE"] = str(folder / "cache")
    import tensorsmith as ts
    from tensorsmith.measure.comparison import compare

    ts.compile(folder / "model.onnx").export_library(folder / "model.so")
    own, tools = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    x = np.random.default_rng(0).standard_normal((2, width), np.float32)
    found, wanted = ts.load_module(folder / "model.so")(x), expected(x, layers)
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "nodes": layers * NODES_PER_LAYER,
        "weights, MB": layers * width * width * 4 / 1e6,
        "Python, CPU s": own.ru_utime + own.ru_stime,
        "clang, CPU s": tools.ru_utime + tools.ru_stime,
        # A child inherits its parent's peak, so the two cannot be told apart.
        "largest process, MB": max(own.ru_maxrss, tools.ru_maxrss) * unit / 1e6,
        "error": compare("", found, wanted.astype(found.dtype), 0).error,
    }


def measure(layers, width):
    """Compile in a fresh process with an empty cache, and compare the result with NumPy's."""
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name), layers, width)
        # A spawned process would start with this one's peak memory as its own.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            return pool.apply(_compile_and_run, (Path(name), layers, width))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[1000, 10000])
    parser.add_argument("--gigabytes", type=float, help="the size of the weights")
    options = parser.parse_args()
    if options.gigabytes:
        rows = [measure(int(options.gigabytes * 1e9 / (4 * 4096**2)) + 1, 4096)]
    else:
        rows = [measure(count // NODES_PER_LAYER, 32) for count in options.nodes]
    print("|", " | ".join(rows[0]), "|")
    print("|---" * len(rows[0]) + "|")
    for row in rows:
        print("|", " | ".join(f"{value:.5g}" for value in row.values()), "|")


if __name__ == "__main__":
    main()
