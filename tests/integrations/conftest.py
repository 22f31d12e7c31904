import numpy as np
import onnx.parser
import pytest
from support import normal

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.runtime.abi import DTYPES


def lowered(name, *arguments):
    tensors = [x for x in arguments if isinstance(x, te.Tensor)]
    return ts.lower(
        te.create_schedule([x.op for x in tensors if x.op.input_tensors]), arguments, name
    )


def addone(step=1):
    a = te.placeholder((te.var("n"),), name="a")
    return lowered("addone", a, te.compute(a.shape, lambda i: a[i] + step, name="b"))


@pytest.fixture(scope="session")
def kernels():
    """One library with a function for each kind of signature."""
    n, m, gain = te.var("n"), te.var("m"), te.var("gain", "float32")
    a, b, slope = (te.placeholder((n,), name=name) for name in ("a", "b", "slope"))
    # Its size has the name of the first one's, and is another.
    other = te.placeholder((te.var(),), name="other")
    each = [te.placeholder((n,), dtype, name=f"of_{dtype}") for dtype in DTYPES]

    def like(name, rule, shape=(n,)):
        return te.compute(shape, rule, name=name)

    def backwards(x):
        return lambda i: x[n - 1 - i]

    return ts.build(
        [
            addone(),
            lowered("add", a, b, like("c", lambda i: a[i] + b[i])),
            lowered(
                "both",
                like("total", lambda i: a[i] + b[i]),
                a,
                b,
                like("pairs", lambda i: a[i // 2], (2 * n,)),
            ),
            lowered(
                "outer", a, other, like("table", lambda i, j: a[i] * other[j], (n, *other.shape))
            ),
            lowered("ramp", a, like("steps", lambda i, j: a[i] + j, (n, m))),
            lowered("repeat", a, m, gain, like("rows", lambda i, j: a[j] * gain, (m, n))),
            lowered("reverse", *each, *(like(f"{x.name}_back", backwards(x)) for x in each)),
            lowered("scale", a, gain, b, like("c", lambda i: a[i] * gain * b[i])),
            lowered(
                "scale_backward",
                *(a, gain, b, slope),
                like("da", lambda i: slope[i] * gain * b[i]),
                like("db", lambda i: slope[i] * gain * a[i]),
            ),
            lowered(
                "hosted",
                a,
                te.extern(
                    a.shape, [a], lambda x, y: te.call_packed("integrations.host", x[0], y[0])
                ),
            ),
        ]
    )


@pytest.fixture(scope="session")
def kernels_path(kernels, tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "kernels.so"
    kernels.export_library(path)
    return path


@pytest.fixture(scope="session")
def addtwo():
    """Another library whose function is named `addone`."""
    return ts.build(addone(step=2))


@pytest.fixture(scope="session")
def dense():
    """A model with weights, an open size, an optional input, and a size that depends on data."""
    graph = ts.Graph()
    x, bias = graph.input("x:0", ("batch", 3)), graph.input("bias", (2,))
    graph.defaults["bias"] = np.float32([1, 2])
    y = ts.ops.relu(ts.ops.add(ts.ops.matmul(x, normal(3, 2)), bias))
    graph.output("y", y)
    graph.output("active", Region(graph).sizing.nonzero(y))
    return ts.compile(graph)


@pytest.fixture(scope="session")
def dense_reference():
    def reference(x, bias=(1, 2)):
        y = np.maximum(np.asarray(x) @ normal(3, 2) + np.float32(bias), 0)
        return y, np.stack(np.nonzero(y))

    return reference


@ts.register_global_func("integrations.host", override=True)
def negate(x, y):
    if not len(x.numpy()):
        raise ValueError("nothing to negate")
    y.copyfrom(-x.numpy())


@pytest.fixture
def host_calls():
    """Gains an item whenever `hosted` runs, which then gives the count so far."""
    calls = []

    def count(x, y):
        calls.append(x.numpy())
        np.asarray(y)[...] = len(calls)

    ts.register_global_func("integrations.host", count, override=True)
    yield calls
    ts.register_global_func("integrations.host", negate, override=True)


@pytest.fixture(scope="session")
def noise():
    text = """<ir_version: 9, opset_import: ["": 19]>
    noise (float[3] x) => (float[3] y) { y = RandomUniformLike(x) }"""
    return ts.compile(onnx.parser.parse_model(text))
