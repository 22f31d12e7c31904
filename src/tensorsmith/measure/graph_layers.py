"""Finds the first layer of a graph that differs from the same layer elsewhere.

Layers are matched by the labels that frontends give to nodes, so the other side may be PyTorch,
an ONNX engine, or the graph before it was quantised.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

from tensorsmith.compiler.driver.compile_model import compile  # noqa: A004
from tensorsmith.compiler.graph.graph import Graph, Node, Value
from tensorsmith.compiler.graph.rewrite import rewrite, users
from tensorsmith.measure.comparison import Array, Arrays, Comparison, describe
from tensorsmith.measure.first_difference import first_difference

# The results of each layer, by its label.
LayerValues: TypeAlias = dict[str, list[Array]]
Judge: TypeAlias = Callable[[str, Array, Array], Comparison]


def _results(graph: Graph, known: Collection[str] = ()) -> dict[str, list[Value]]:
    """What leaves each layer, in order. The parts of an ONNX function count as its `known` call."""

    def layer_of(label: str) -> str:
        parts = label.split("/")
        owners = ("/".join(parts[:count]) for count in range(len(parts), 0, -1))
        return next((owner for owner in owners if owner in known), label)

    readers, results = users(graph), dict[str, list[Value]]()
    for node in graph.nodes:
        layer = layer_of(node.label)
        for value in node.outputs:
            is_used = any(not r or layer_of(r.label) != layer for r in readers.get(value, ()))
            if is_used and not value.is_constant:
                results.setdefault(layer, []).append(value)
    return results


class Probe:
    """A library that also gives the results of a graph's layers, but for the `hidden`.

    Results that are shown are stored, so nothing is fused across them.
    """

    def __init__(
        self,
        graph: Graph,
        known: Collection[str] = (),
        hidden: Collection[str] = (),
        **options: Any,
    ) -> None:
        graph = rewrite(graph)
        self._outputs = list(graph.outputs)
        self._names: dict[str, list[str]] = {}
        unused = "/" * max(map(len, self._outputs))
        for layer, values in _results(graph, known).items():
            for value in () if layer in hidden else values:
                self._names.setdefault(layer, []).append(name := f"{unused}{len(graph.outputs)}")
                graph.output(name, value)
        self._module = compile(graph, **options)

    def outputs(self, batch: Arrays) -> Arrays:
        found = self._module.run(batch)
        return {name: found[name] for name in self._outputs}

    def layers(self, batch: Arrays) -> LayerValues:
        found = self._module.run(batch)
        return {layer: [found[name] for name in names] for layer, names in self._names.items()}


def first_wrong_layer(
    graph: Graph, batch: Arrays, expected: LayerValues, judge: Judge, **options: Any
) -> Comparison | None:
    steps: dict[Node | None, int] = {node: at for at, node in enumerate([*graph.nodes, None])}
    readers, lives = users(graph), {}
    for layer, values in _results(graph, expected).items():
        end = max(steps[reader] for value in values for reader in readers[value])
        lives[layer] = range(steps[values[0].producer], end)

    def compare(shown: Collection[str]) -> Iterator[Comparison]:
        probe = Probe(graph, expected, lives.keys() - shown, **options)
        for layer, found in probe.layers(batch).items():
            yield from _faults(layer, found, expected.get(layer, []), judge)

    return first_difference(lives, compare)


def _faults(
    layer: str, found: Sequence[Array], expected: Sequence[Array], judge: Judge
) -> Iterator[Comparison]:
    """Either side may have results that the other has dropped, so they are matched by type."""
    for kind in dict.fromkeys(map(describe, found)):
        ours, theirs = ([x for x in side if describe(x) == kind] for side in (found, expected))
        results = [[judge(layer, a, b) for b in theirs] for a in ours]
        wrong = [row for row in results if row and not any(x.agrees for x in row)]
        if len(wrong) > max(len(ours) - len(theirs), 0):
            yield wrong[0][0]
