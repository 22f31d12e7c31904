"""Compares the tensors inside a model, to excuse a difference or to find where it starts."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import onnx

from tensorsmith.checking import surgery
from tensorsmith.checking.compare import Arrays, Comparison, compare, compare_rounded
from tensorsmith.checking.reference import Reference
from tensorsmith.frontends.onnx.scopes import origin
from tensorsmith.runtime.module import Module

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomUniform"}
_RANDOM |= {"RandomNormalLike", "RandomUniformLike"}
_QUANTISING = {"DynamicQuantizeLinear", "QuantizeLinear", "QLinearConv", "QLinearMatMul"}


@dataclass(frozen=True)
class Difference:
    layer: str
    comparison: Comparison


def random_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the main graph that draw random numbers, or hold or call one that does."""
    functions = {(function.domain, function.name): function for function in model.functions}

    def draws(node: onnx.NodeProto) -> bool:
        if function := functions.get((node.domain, node.op_type)):
            return any(map(draws, surgery.nested(function.node)))
        may_train = node.op_type == "Dropout" and any(node.input[2:])
        return node.op_type in _RANDOM or (may_train and not _is_false(model, node.input[2]))

    return (node for node in model.graph.node if any(map(draws, surgery.nested([node]))))


def _is_false(model: onnx.ModelProto, name: str) -> bool:
    constants = [t for t in model.graph.initializer if t.name == name]
    for node in model.graph.node:
        if node.op_type == "Constant" and node.output[0] == name:
            constants.append(node.attribute[0].t)
    return any(not onnx.numpy_helper.to_array(tensor).any() for tensor in constants)


class Layers:
    """Every tensor of one run of the reference, and the means to compare ours with them.

    Two engines may rightly part at some nodes: random ones, those that round, and those that the
    reference gets wrong. What follows such a node is given the reference's result for it.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Arrays,
        reference: Reference,
        build: Callable[[onnx.ModelProto], Module],
        tolerance: float,
    ) -> None:
        self._model, self._inputs, self._build, self._tolerance = model, inputs, build, tolerance
        self._nodes = [node for node in model.graph.node if node.op_type != "Constant"]
        self._producers = {name: node for node in self._nodes for name in node.output if name}
        exposed = surgery.exposing(model, self._producers)
        self._expected = type(reference)(exposed).run(inputs)
        self.notes: list[str] = []
        self._untrusted: set[str] = set()
        self._rounded: set[str] = set()
        self._find_excuses(reference)

    def _find_excuses(self, reference: Reference) -> None:
        excused: dict[str, list[onnx.NodeProto]] = {}
        for node in random_nodes(self._model):
            excused.setdefault("both engines were given the same random draws", []).append(node)
        weights = {t.name: t for t in self._model.graph.initializer}
        for node in self._nodes:
            if not self._expected.keys() & node.output:
                continue
            values = {name: self._expected.get(name, self._inputs.get(name)) for name in node.input}
            values |= {n: onnx.numpy_helper.to_array(weights[n]) for n in values if n in weights}
            known = {name: array for name, array in values.items() if array is not None}
            if fault := reference.known_fault(node, known):
                excused.setdefault(f"{reference.name} is not trusted: {fault}", []).append(node)
            elif node.op_type in _QUANTISING:
                self._rounded.add(node.output[0])
        for reason, nodes in excused.items():
            self._untrusted.update(name for node in nodes for name in node.output)
            more = f" and {len(nodes) - 1} more" if nodes[1:] else ""
            self.notes.append(f"{origin(nodes[0])}{more} not compared, since {reason}")
        if self._rounded:
            self.notes.append(
                "rounding magnifies tiny differences, so each quantised tensor was compared "
                "to within one step and then taken from the reference"
            )

    def outputs(self) -> list[Comparison]:
        """The outputs and the excused tensors. All else is fused as it would be in a library."""
        outputs = [info.name for info in self._model.graph.output]
        return self._compare({*outputs, *self._rounded})

    def first_difference(self) -> Difference | None:
        found = self._first_wrong(self._producers) or self._bisect()
        return Difference(origin(self._producers[found.name]), found) if found else None

    def _bisect(self) -> Comparison | None:
        """Showing every tensor prevents fusion, so look for the shortest wrong prefix instead."""
        found: dict[int, Comparison | None] = {}

        def is_wrong(count: int) -> bool:
            wanted = {info.name for info in self._model.graph.output} | self._rounded
            wanted = wanted.union(*map(surgery.reads, self._nodes[count:]))
            made = {name for node in self._nodes[:count] for name in node.output}
            found[count] = self._first_wrong(made & wanted)
            return found[count] is not None

        counts = range(len(self._nodes) + 1)
        return found.get(bisect_left(counts, True, key=is_wrong))

    def _first_wrong(self, names: Collection[str]) -> Comparison | None:
        return next((result for result in self._compare(names) if not result.agrees), None)

    def _compare(self, names: Collection[str]) -> list[Comparison]:
        """The tensors `names`, in the order in which they are computed."""
        shown = [name for name in self._expected if name in names and name not in self._untrusted]
        if not shown:
            return []
        probe = surgery.exposing(self._model, shown)
        excused = self._untrusted | self._rounded
        pinned = surgery.pin(probe, {n: x for n, x in self._expected.items() if n in excused})
        actual = run_on(self._build(probe), self._inputs | pinned)
        return [
            compare_rounded(name, actual[name], self._expected[name])
            if name in self._rounded
            else compare(name, actual[name], self._expected[name], self._tolerance)
            for name in shown
        ]


def run_on(module: Module, inputs: Arrays) -> Arrays:
    """Run `module` on those of `inputs` that it takes: it lacks the ones fixed as constants."""
    taken = {parameter.name for parameter in module[module.entry_name].inputs}
    return module.run({name: array for name, array in inputs.items() if name in taken})
