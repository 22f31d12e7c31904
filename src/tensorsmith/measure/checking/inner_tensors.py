"""Compares the tensors inside a model, to excuse a difference or to find where it starts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

import onnx

from tensorsmith.frontends.onnx.scopes import origin
from tensorsmith.measure.checking import surgery
from tensorsmith.measure.checking.references import Reference
from tensorsmith.measure.comparison import Array, Arrays, Comparison, compare, compare_rounded
from tensorsmith.measure.first_difference import first_difference
from tensorsmith.runtime.module import Module

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomUniform"}
_RANDOM |= {"RandomNormalLike", "RandomUniformLike"}
_QUANTISING = {"DynamicQuantizeLinear", "QuantizeLinear"}
# How far rounding activations to 8 bits moves a result. ONNX Runtime also rounds an LSTM's state in
# each step, which we do not: that moves the results of trained ones by up to 2e-2.
_ROUNDING_ERRORS = {"DynamicQuantizeLSTM": 5e-2, "DynamicQuantizeMatMul": 1e-2, "MatMulNBits": 1e-2}


def _quantises(node: onnx.NodeProto) -> bool:
    if node.op_type == "QGemm":
        return any(node.input[7:])
    return node.op_type in _QUANTISING or node.op_type.startswith("QLinear")


def _rounds_inside(node: onnx.NodeProto) -> bool:
    """Whether it gives floats, from activations that it rounds to 8 bits."""
    if node.op_type == "MatMulNBits":
        return surgery.attribute(node, "accuracy_level") == 4
    return node.op_type in _ROUNDING_ERRORS


def _conditions_around_rounding(model: onnx.ModelProto) -> set[str]:
    """Those of the branches in which a layer rounds, as in a merged decoder."""
    return {
        node.input[0]
        for node in model.graph.node
        if node.op_type == "If"
        if any(_quantises(x) or _rounds_inside(x) for x in surgery.nested([node]))
    }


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

    Two engines may rightly part at some nodes: random ones, and those that round. What follows
    such a node is given the reference's result for it.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Arrays,
        reference: Reference,
        build: Callable[[onnx.ModelProto], Module],
        tolerance: float,
    ) -> None:
        if conditions := _conditions_around_rounding(model):
            model = surgery.with_branches_taken(model, reference.tensors(conditions, inputs))
            reference = reference.of(model)
        self._model, self._inputs, self._build, self._tolerance = model, inputs, build, tolerance
        self._nodes = [node for node in model.graph.node if node.op_type != "Constant"]
        self._producers = {name: node for node in self._nodes for name in node.output if name}
        self._expected = reference.tensors(self._producers, inputs)
        drawing = list(random_nodes(model))
        self._drawn = {name for node in drawing for name in node.output}
        self._rounded = {node.output[0] for node in self._nodes if _quantises(node)}
        self._coarse = {
            name: _ROUNDING_ERRORS[node.op_type]
            for node in filter(_rounds_inside, self._nodes)
            for name in filter(None, node.output)
        }
        self._lasting = (
            {info.name for info in model.graph.output} | self._rounded | self._coarse.keys()
        )
        self.notes: list[str] = []
        if drawing:
            more = f" and {len(drawing) - 1} more" if drawing[1:] else ""
            self.notes.append(
                f"{origin(drawing[0])}{more} not compared, since both engines were given the "
                "same random draws"
            )
        if self._rounded:
            self.notes.append(
                "rounding magnifies tiny differences, so each quantised tensor was compared "
                "to within one step and then taken from the reference"
            )
        if self._coarse:
            self.notes.append(
                "each layer that rounds its activations to 8 bits was compared to within "
                f"{max(self._coarse.values()):g} and then taken from the reference"
            )

    def outputs(self) -> list[Comparison]:
        """The outputs and the excused tensors. All else is fused as it would be in a library."""
        return self._compare(self._lasting)

    def first_difference(self) -> tuple[str, Comparison] | None:
        """The layer, and its tensor."""
        ends = {name: at for at, node in enumerate(self._nodes) for name in surgery.reads(node)}
        ends |= dict.fromkeys(self._lasting, len(self._nodes))
        made = {name: at for at, node in enumerate(self._nodes) for name in node.output if name}
        lives = {name: range(at, ends.get(name, at)) for name, at in made.items()}
        found = first_difference(lives, self._compare)
        return (origin(self._producers[found.name]), found) if found else None

    def _compare(self, names: Collection[str]) -> list[Comparison]:
        """The tensors `names`, in the order in which they are computed."""
        shown = [name for name in self._expected if name in names and name not in self._drawn]
        if not shown:
            return []
        probe = surgery.exposing(self._model, shown)
        excused = self._drawn | self._rounded | self._coarse.keys()
        pinned = surgery.pin(probe, {n: x for n, x in self._expected.items() if n in excused})
        actual = run_on(self._build(probe), self._inputs | pinned)
        return [self._judged(name, actual[name]) for name in shown]

    def _judged(self, name: str, actual: Array) -> Comparison:
        if name in self._rounded:
            return compare_rounded(name, actual, self._expected[name])
        least = self._coarse.get(name, 0)
        return compare(name, actual, self._expected[name], max(self._tolerance, least))


def run_on(module: Module, inputs: Arrays) -> Arrays:
    """Run `module` on those of `inputs` that it takes: it lacks the ones fixed as constants."""
    taken = {parameter.name for parameter in module[module.entry_name].inputs}
    return module.run({name: array for name, array in inputs.items() if name in taken})
