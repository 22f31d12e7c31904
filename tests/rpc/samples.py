"""The libraries that the tests upload."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
from support import normal

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.compiler.graph.sizing import Sizing
from tensorsmith.compiler.ir.stmt import NativeCall

X = np.float32([1, 2, 3])
WEIGHT = normal(32, 48)
_MODEL = """
<ir_version: 8, opset_import: ["": 17]>
net (float[24, 32] data) => (float[24, 48] result) { result = MatMul(data, weight) }
"""
_MISDEEDS = {"crash": "__builtin_trap();", "hang": "for (volatile int on = 1; on;);"}


def kernels(target="cpu"):
    """`add_one`, `scale` with a scalar, `count` whose output has any size, `crash` and `hang`."""
    n, factor = te.var("n"), te.var("factor", "float32")
    a = te.placeholder((n,), name="a")

    def lowered(name, shape, element, *inputs):
        b = te.compute(shape, element, name="b")
        return ts.lower(te.create_schedule(b.op), [*inputs, b], name)

    functions = [
        lowered("add_one", (n,), lambda i: a[i] + 1, a),
        lowered("scale", (n,), lambda i: a[i] * factor, a, factor),
        lowered("count", (te.var("m"),), lambda i: i.astype("float32"), a),
    ]
    for name, body in _MISDEEDS.items():
        call = NativeCall(f"do_{name}", (), f"static void do_{name}(void) {{ {body} }}")
        functions.append(replace(lowered(name, (n,), lambda i: a[i], a), body=call))
    return ts.build(functions, target=target)


def selection():
    """The size of `where` depends on data, and that of `twice` is an expression."""
    graph = ts.Graph()
    x = graph.input("x", ("n",))
    graph.output("where", Sizing(graph).nonzero(x))
    graph.output("twice", ts.ops.concatenate([x, x * np.float32([3])]))
    return graph


def add_one_on(session, libraries):
    session.upload(libraries / "kernels.so")
    return session.load_module("kernels.so")(X).tolist()


def write_model(folder):
    proto = onnx.parser.parse_model(_MODEL)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "weight"))
    onnx.save(proto, path := folder / "net.onnx")
    return path


def tensorsmith(*arguments, status=0):
    """What a command prints, or if it is to fail, its error."""
    command = [sys.executable, "-m", "tensorsmith", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr if status else done.stdout
