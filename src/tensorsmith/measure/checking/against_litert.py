"""Checks a TensorFlow Lite file against LiteRT, and names the first layer that differs."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorsmith.common.errors import Error, UnsupportedError
from tensorsmith.frontends.tflite.frames import keeps_levels
from tensorsmith.frontends.tflite.from_tflite import reached, signature_keys, typed_input
from tensorsmith.frontends.tflite.model_file import Model, Operator, Signature, Tensor, read_tflite
from tensorsmith.frontends.tflite.step import CONVERTERS
from tensorsmith.measure.checking.output_check import STALE, OutputCheck, Report
from tensorsmith.measure.comparison import Array, Arrays, Comparison, compare, distance
from tensorsmith.measure.random_inputs import Shapes
from tensorsmith.runtime.module import Module

_PRODUCTS = ("CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "LSTM")
# Of a tensor's largest magnitude, where LiteRT rounds inside a layer and we do not.
_INNER_ROUNDING = 0.05
# LiteRT interpolates its 16-bit functions in tables, so a step is one of 8 bits.
_STEPS = {"int16": 256}
_LEVELS_NOTE = (
    "rounding magnifies tiny differences, so each quantised tensor was compared to within one "
    "step and then taken from the reference"
)
_INNER_NOTE = (
    "LiteRT rounds inside some layers that we compute in float, so those were compared to within "
    f"{_INNER_ROUNDING:.0%} of their range and then taken from the reference"
)


def entry_signature(model: Model) -> Signature:
    return model.signatures[signature_keys(model)[0]]


def table_lengths(model: Model) -> dict[str, int]:
    """For each input whose values index tables, the length of the shortest."""
    signature, limits = entry_signature(model), dict[str, int]()
    origins: dict[Tensor | None, str] = {x: name for name, x in signature.inputs.items()}
    for operator in signature.subgraph.operators:
        operands = [*operator.inputs, None, None][:2]
        table, indices = operands[::-1] if operator.name == "EMBEDDING_LOOKUP" else operands
        if operator.name in ("GATHER", "EMBEDDING_LOOKUP") and table and indices in origins:
            name, length = origins[indices], table.shape[operator.options.get("axis", 0)]
            limits[name] = min(limits.get(name, length), length)
        elif operands[0] in origins and _keeps_values(operator):
            origins |= dict.fromkeys(operator.outputs, origins[operands[0]])
    return limits


def _keeps_values(operator: Operator) -> bool:
    """Keras adds the length of a table to negative indices, and so selects."""
    converter = CONVERTERS.get(operator.name)
    return operator.name in ("CAST", "LESS", "SELECT", "SELECT_V2") or bool(
        converter and converter.moves
    )


class LiteRtCheck(OutputCheck):
    reference = "LiteRT"
    needs = (("ai_edge_litert", "litert"),)

    def __init__(
        self, path: Path, build: Callable[[Any], Module], library: Module | None = None
    ) -> None:
        self._model, self._build, self._has_library = read_tflite(path), build, bool(library)
        self._signature = entry_signature(self._model)
        super().__init__(path, build, library)

    def index_limits(self) -> Mapping[str, int]:
        return table_lengths(self._model)

    def expected(self, inputs: Arrays) -> Arrays:
        outputs = self._signature.outputs
        found = self._tensors(inputs, outputs.values())
        is_open = any(-1 in x.shape for x in self._signature.inputs.values())
        if is_open and not any(x.size for x in found.values()):
            raise ValueError("its outputs are empty, as when a window is longer than its input")
        return {name: found[tensor] for name, tensor in outputs.items()}

    def run(
        self, given: Arrays, shapes: Shapes, tolerance: float | None = None, seed: int = 0
    ) -> Report:
        report = super().run(given, shapes, tolerance, seed)
        try:
            if not (report.agrees or (self._has_library and self._is_stale(report))):
                self._explain(report)
        except Error as error:
            report.notes.append(f"the layers could not be compared: {error}")
        return report

    def _tensors(self, inputs: Arrays, wanted: Collection[Tensor]) -> dict[Tensor, Array]:
        if absent := self._signature.inputs.keys() - inputs.keys():
            raise self.missing(min(absent))
        given = {name: typed_input(x, inputs[name]) for name, x in self._signature.inputs.items()}
        # XNNPACK hides the tensors between its layers, but only it has MediaPipe's operators.
        for resolver in ("BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN"):
            try:
                peer = self._invoked(resolver, given)
            except RuntimeError as error:
                if not re.search("Select TensorFlow op|unresolved custom op", str(error)):
                    raise
                if {*wanted} - {*self._signature.outputs.values()}:
                    break
            else:
                subgraph = self._model.subgraphs.index(self._signature.subgraph)
                found = {tensor: _read(peer, tensor, subgraph) for tensor in wanted}
                return {tensor: array for tensor, array in found.items() if array is not None}
        cause = f"LiteRT lacks the custom or Flex operators of {self.path}"
        raise UnsupportedError(cause, hint="check the model that it was made from")

    def _invoked(self, resolver: str, given: Arrays) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        peer = Interpreter(
            model_content=self._model.contents,
            experimental_op_resolver_type=OpResolverType[resolver],
            experimental_preserve_all_tensors=resolver != "BUILTIN",
        )
        if key := signature_keys(self._model)[0]:
            peer.get_signature_runner(key)(**given)
            return peer
        for name, tensor in self._signature.inputs.items():
            peer.resize_tensor_input(tensor.index, given[name].shape)
        peer.allocate_tensors()
        for name, tensor in self._signature.inputs.items():
            peer.set_tensor(tensor.index, given[name])
        peer.invoke()
        return peer

    def _is_stale(self, report: Report) -> bool:
        """Layers are compared in a new build, which speaks only for a library that it matches."""
        taken, ours = self.taken(report.inputs), self.actual(report.inputs)
        fresh = self._build(self.path).session().run(taken)
        if all(compare(name, ours[name], x, report.tolerance).agrees for name, x in fresh.items()):
            return False
        report.notes.append(STALE)
        return True

    def _explain(self, report: Report) -> None:
        """Layers that round are excused. What differs after that is found among all layers."""
        layers = [one for one in self._signature.subgraph.operators if _is_layer(one)]
        outputs = self._signature.outputs
        made = [x for one in layers for x in one.outputs]
        expected = self._tensors(report.inputs, [*made, *outputs.values()])
        producers = {x: one for one in layers for x in one.outputs if x in expected}
        inner = {x for x, one in producers.items() if self._rounds_inside(one)}
        rounded = (x for x, one in producers.items() if not keeps_levels(one))
        excused = dict.fromkeys(x for x in rounded if x.quantization or x in inner)

        def compared(shown: Collection[Tensor]) -> Iterator[tuple[Tensor, Comparison]]:
            pinned = {_key(x): expected[x] for x in excused}
            probe = self._build(_probe(self._model, shown, {x: expected[x] for x in excused}))
            actual = probe.session().run(self.taken(report.inputs) | pinned)
            for x in shown:
                ours, theirs = actual[f"{_key(x)} of ours"], expected[x]
                room = _INNER_ROUNDING * _range(theirs, x) if x in inner else 0
                room = (
                    max(room, _STEPS.get(x.dtype, 1)) if x.quantization and x in excused else room
                )
                yield x, _compare(x.name, ours, theirs, report.tolerance, room)

        found: dict[Tensor, Comparison] = {}
        if excused:
            report.notes += [_LEVELS_NOTE] * any(x.quantization for x in excused)
            report.notes += [_INNER_NOTE] * bool(inner)
            found = dict(compared(dict.fromkeys([*excused, *outputs.values()])))
            report.outputs = [replace(found[x], name=name) for name, x in outputs.items()]
            if all(result.agrees for result in found.values()):
                return
        for tensor, result in (*compared(producers), *found.items()):
            if not result.agrees and (layer := producers.get(tensor)):
                report.first = f"{layer.name} {layer.label!r}", result
                return

    def _rounds_inside(self, operator: Operator) -> bool:
        """LiteRT quantises the float input of quantised weights, and the state of an LSTM."""
        if {"body", "then"} & operator.options.keys():
            inside = reached(
                self._model, [replace(self._signature.subgraph, operators=(operator,))]
            )
            operators = [one for subgraph in inside[1:] for one in subgraph.operators]
            return any(x and x.quantization for one in operators for x in one.inputs)
        is_quantised = any(x and x.quantization for x in operator.inputs)
        is_inexact = "LSTM" in operator.name or not operator.outputs[0].quantization
        return is_quantised and is_inexact and any(name in operator.name for name in _PRODUCTS)


def _read(peer: Any, tensor: Tensor, subgraph: int) -> Array | None:
    """LiteRT has no data for a tensor without elements, or for an unused result of a loop."""
    try:
        return np.asarray(peer.get_tensor(tensor.index, subgraph))
    except ValueError:
        details = peer.get_tensor_details(subgraph)
        shape, dtype = next((x["shape"], x["dtype"]) for x in details if x["index"] == tensor.index)
        return None if shape.all() else np.zeros(shape, dtype)


def _is_layer(operator: Operator) -> bool:
    """Whether it makes real tensors of more than weights."""
    is_real = not any(
        x.dtype.startswith(("complex", "resource", "variant")) for x in operator.outputs
    )
    is_weight = operator.name in ("DEQUANTIZE", "DENSIFY")
    return bool(operator.outputs) and is_real and not is_weight


def _key(tensor: Tensor) -> str:
    return f"tensor {tensor.index}"


def _probe(model: Model, shown: Collection[Tensor], pinned: Mapping[Tensor, Array]) -> Model:
    """`model` with `shown` as its outputs, and with inputs that stand in for `pinned` tensors."""
    signature = entry_signature(model)
    stand_ins = {x: replace(x, shape=array.shape) for x, array in pinned.items()}
    operators = tuple(
        replace(one, inputs=tuple(x and stand_ins.get(x, x) for x in one.inputs))
        for one in signature.subgraph.operators
    )
    inputs = {**signature.inputs, **{_key(x): x for x in stand_ins.values()}}
    outputs = {f"{_key(x)} of ours": x for x in shown}
    probed = Signature(replace(signature.subgraph, operators=operators), inputs, outputs)
    return replace(model, signatures={"": probed})


def _range(array: Array, tensor: Tensor) -> float:
    zero = tensor.quantization.zero_point[0] if tensor.quantization else 0
    return float(np.abs(array.astype(np.float64) - zero).max(initial=0))


def _compare(
    name: str, actual: Array, expected: Array, tolerance: float, room: float
) -> Comparison:
    """Beyond the `tolerance`, elements may be `room` apart."""
    strict = compare(name, actual, expected, tolerance)
    if strict.agrees or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return strict
    gap = float(distance(actual, expected).max())
    return (
        Comparison(name, True, strict.error, f"at most {gap:.2g} apart") if gap <= room else strict
    )
