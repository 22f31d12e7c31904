"""Finds the first layer of a graph that differs from the same layer elsewhere.

Layers are matched by the labels that frontends give to nodes, so the other side may be PyTorch,
an ONNX engine, or the graph before it was quantised.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorsmith.checking.compare import Array, Arrays
from tensorsmith.driver.compile import compile  # noqa: A004
from tensorsmith.graph.graph import Graph, Value
from tensorsmith.graph.rewrite import rewrite, users
from tensorsmith.pipeline.checks import Criterion

# The results of each layer, by its label.
LayerValues: TypeAlias = dict[str, list[Array]]


@dataclass(frozen=True)
class Difference:
    layer: str
    detail: str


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
    """A library that also gives the results of a graph's layers: all, or `only` some of them.

    Results that are shown are stored, so nothing is fused across them.
    """

    def __init__(
        self, graph: Graph, known: Collection[str] = (), only: slice = slice(None), **options: Any
    ) -> None:
        graph = rewrite(graph)
        self._outputs = list(graph.outputs)
        self._names: dict[str, list[str]] = {}
        unused = "/" * max(map(len, self._outputs))
        for layer, values in list(_results(graph, known).items())[only]:
            for value in values:
                self._names.setdefault(layer, []).append(name := f"{unused}{len(graph.outputs)}")
                graph.output(name, value)
        self._module = compile(graph, **options)

    def outputs(self, batch: Arrays) -> Arrays:
        found = self._module.run(batch)
        return {name: found[name] for name in self._outputs}

    def layers(self, batch: Arrays) -> LayerValues:
        found = self._module.run(batch)
        return {layer: [found[name] for name in names] for layer, names in self._names.items()}


def first_difference(
    graph: Graph, batch: Arrays, expected: LayerValues, criterion: Criterion, **options: Any
) -> Difference | None:
    def among(only: slice) -> Difference | None:
        for layer, found in Probe(graph, expected, only, **options).layers(batch).items():
            if detail := _fault(found, expected.get(layer, []), criterion):
                return Difference(layer, detail)
        return None

    if difference := among(slice(None)):
        return difference
    # Then it takes fusion to go wrong, so show one layer at a time.
    places = range(len(_results(graph, expected)))
    first = bisect_left(places, True, key=lambda at: bool(among(slice(at, at + 1))))
    return among(slice(first, first + 1))


def _fault(found: Sequence[Array], expected: Sequence[Array], criterion: Criterion) -> str | None:
    """Either side may have results that the other has dropped, so they are matched by type."""
    for kind in dict.fromkeys((x.dtype, x.shape) for x in found):
        ours, theirs = (
            [x for x in side if (x.dtype, x.shape) == kind] for side in (found, expected)
        )
        faults = [[criterion.fault(a, b) for b in theirs] for a in ours]
        wrong = [row for row in faults if row and all(row)]
        if len(wrong) > max(len(ours) - len(theirs), 0):
            return wrong[0][0]
    return None
