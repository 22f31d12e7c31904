"""What the files in version1/ were made from. They are never made again: later releases must
open them as they are. A later version of a format gets a folder of its own.

The compiler of commit 96a3ac0 wrote them, for any x86-64 Linux. add.so adds two vectors, layer.*
is `layer("rows")` with its weights apart, and graph.* is `layer(2)` as three files. The log has
measured trials of `product`, and made-up gains for it and for `convolution`.

checksums/ has `layer("rows")` again, as version 1 is written with its checksums.
"""

import numpy as np

import tensorsmith as ts
from tensorsmith import te

WEIGHT = np.arange(12, dtype="float32").reshape(4, 3) - 5


def layer(rows):
    graph = ts.Graph()
    graph.output("y", ts.ops.relu(graph.input("x", (rows, 4)) @ WEIGHT))
    return graph


def convolution():
    graph, weight = ts.Graph(), np.ones((16, 16, 3, 3), "float32")
    graph.output("y", ts.ops.conv(graph.input("x", (1, 16, 12, 12)), weight))
    return graph


def product():
    a, b = te.placeholder((24, 32), name="A"), te.placeholder((32, 32), name="B")
    k = te.reduce_axis((0, 32))
    return [a, b, te.compute((24, 32), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")]
