"""Runs a subgraph's operators through their converters."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorsmith.common.errors import ModelError, UnsupportedError, originating_in
from tensorsmith.compiler.graph.control_flow import MOST_NESTING, Region
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.frontends.tflite import converters  # noqa: F401
from tensorsmith.frontends.tflite.model_file import Model, Operator, Subgraph, Tensor
from tensorsmith.frontends.tflite.step import (
    ACTIVATIONS,
    CONVERTERS,
    Complex,
    Converter,
    Item,
    Step,
    quantized,
)
from tensorsmith.frontends.tflite.tensor_data import contents, element_type

# Subgraphs that each call the next twice would take forever.
_MOST_STEPS = 200_000


@dataclass(frozen=True)
class Frame:
    """One call of a subgraph. `variables` are shared by all, and hold what was last assigned."""

    model: Model
    region: Region
    variables: dict[str, Value]
    depth: int = 0
    steps: Iterator[int] = field(default_factory=itertools.count)
    items: dict[Tensor, Item] = field(default_factory=dict)
    producers: dict[Tensor, Operator] = field(default_factory=dict)

    def call(self, index: int, arguments: Sequence[Item], region: Region) -> list[Item]:
        """The results of another subgraph, in `region`."""
        subgraph = self.model.subgraph(index)
        if self.depth >= MOST_NESTING:
            raise UnsupportedError(f"subgraphs are nested more than {MOST_NESTING} deep")
        if len(arguments) != len(subgraph.inputs):
            raise ModelError(f"subgraph {index} does not take {len(arguments)} inputs")
        inner = replace(self, region=region, depth=self.depth + 1, items={}, producers={})
        inside = (region.capture(x) if isinstance(x, Value) else x for x in arguments)
        inner.run(subgraph, dict(zip(subgraph.inputs, inside, strict=True)))
        return list(map(inner.read, subgraph.outputs))

    def run(self, subgraph: Subgraph, inputs: Mapping[Tensor, Item]) -> None:
        for tensor, item in inputs.items():
            self._write(tensor, item)
        for operator in subgraph.operators:
            origin = f"{operator.name} {operator.label!r}"
            with self.region.graph.labelled(operator.label), originating_in(origin):
                if next(self.steps) > _MOST_STEPS:
                    raise UnsupportedError(f"the model expands to over {_MOST_STEPS:,} operators")
                results = self._convert(operator)
                if len(results) != len(operator.outputs):
                    raise ModelError(f"it has {len(operator.outputs)} outputs, not {len(results)}")
                for tensor, item in zip(operator.outputs, results, strict=True):
                    self._write(tensor, item)
                    self.producers[tensor] = operator

    def read(self, tensor: Tensor) -> Item:
        if tensor not in self.items:
            if tensor.data is None:
                raise ModelError(f"nothing has computed the tensor {tensor.name!r}")
            self.items[tensor] = self.region.graph.shared_constant(contents(tensor), tensor.name)
        return self.items[tensor]

    def operands(self, operator: Operator) -> list[Item | None]:
        return [self.read(tensor) if tensor else None for tensor in operator.inputs]

    def _write(self, tensor: Tensor, item: Item) -> None:
        is_list = tensor.dtype == "variant"
        if isinstance(item, Value) and not is_list and item.dtype is not element_type(tensor):
            raise ModelError(f"the tensor {tensor.name!r} is {tensor.dtype}, but gets {item.dtype}")
        self.items[tensor] = item

    def _convert(self, operator: Operator) -> list[Item]:
        converter = CONVERTERS[operator.name]
        items = self.operands(operator)
        step = Step(operator, self, items, converter.as_stored or keeps_levels(operator))
        if not (converter.moves and any(isinstance(x, Complex) for x in items)):
            return _results(converter, step)
        parts = (
            _results(converter, replace(step, items=[getattr(x, part, x) for x in items]))
            for part in ("real", "imaginary")
        )
        return list(map(Complex, *parts))


def keeps_levels(operator: Operator) -> bool:
    """Whether it only moves elements, between tensors that are all quantised alike."""
    if not (moves := CONVERTERS[operator.name].moves) or operator.options.get("activation"):
        return False
    tensors = [x for x in (*operator.inputs[moves], *operator.outputs) if x]
    first = tensors[0].quantization if tensors else None
    return bool(first and first.scale.size == 1) and all(
        x.quantization == first and x.dtype == tensors[0].dtype for x in tensors
    )


def _results(converter: Converter, step: Step) -> list[Any]:
    found = converter.convert(step)
    results = list(found) if isinstance(found, list | tuple) else [found]
    if activation := step.operator.options.get("activation"):
        if activation not in ACTIVATIONS:
            raise UnsupportedError(f"the activation number {activation} is not supported")
        results = list(map(ACTIVATIONS[activation], results))
    if step.on_levels:
        return results
    return [
        quantized(x, step.result(at)) if isinstance(x, Value) else x for at, x in enumerate(results)
    ]
