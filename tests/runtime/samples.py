"""Models that the tests of the runtime and of its bindings share."""

from support import normal

import tensorsmith as ts

IMAGE = normal(1, 3, 8, 8)


def small_network(*, batch=1, seed=0, classes=5):
    graph = ts.Graph()
    x = graph.input("data", (batch, 3, 8, 8), "float32")
    x = ts.ops.relu(ts.ops.conv(x, normal(4, 3, 3, 3, seed=seed), strides=(2, 2)))
    features = ts.ops.reshape(x, (-1, 36))
    graph.output("logits", ts.ops.matmul(features, normal(36, classes, seed=seed)))
    graph.output('fea"tures \U0001f408', features)
    return graph
