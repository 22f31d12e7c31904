"""Optimising changes no result, and the results are those of an outside reference."""

import pytest
from onnx_cases import onnx_runtime
from onnx_text import assert_same
from random_graphs import RandomGraph

import tensorsmith as ts
from tensorsmith.compiler.lang.evaluate import evaluate
from tensorsmith.frontends import import_model


def unoptimised(model, feed):
    """Each operator's definition, evaluated in turn by NumPy."""
    graph = import_model(model, {name: array.shape for name, array in feed.items()})
    arrays = {x: feed[x.name] for x in graph.inputs}
    for node in graph.nodes:
        operands = [arrays.get(x, x.data) for x in node.inputs]
        given = dict(zip(node.definition.operands, operands, strict=True))
        arrays.update(zip(node.outputs, evaluate(node.definition.results, given), strict=True))
    return [arrays[x] for x in graph.outputs.values()]


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]
)
def test_a_random_graph(seed):
    graph = RandomGraph(seed, steps=10)
    # Every other graph is compiled for fixed sizes, which take other schedules.
    feeds = graph.feeds[1:] if seed % 2 else graph.feeds
    shapes = {name: array.shape for name, array in feeds[0].items()} if seed % 2 else None
    module = ts.compile(graph.model, shapes=shapes)
    for feed in feeds:
        found = list(module.run(feed).values())
        assert_same(found, unoptimised(graph.model, feed), tolerance=1e-4)
        assert_same(found, onnx_runtime(graph.model, feed), tolerance=1e-4)
