"""`torch.cond`, `torch.while_loop`, `scan` and `map`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import as_condition
from tensorsmith.compiler.ir.expr import TRUE, Const, Expr, Var
from tensorsmith.compiler.ops.slicing import take_one
from tensorsmith.frontends.torch.call import CONVERTERS, Call, Operand
from tensorsmith.frontends.torch.interpreter import interpret


def _run(module: torch.fx.GraphModule, operands: Sequence[Operand], region: Region) -> list[Any]:
    inside = [region.capture(x) if isinstance(x, Value) else x for x in operands]
    return interpret(module, inside, region)


def _test(call: Call, condition: Operand) -> Expr:
    scalar = call.sizing.scalars(condition)[0] if isinstance(condition, Value) else condition
    return call.sizing.decide(as_condition(scalar))


def _tensors(call: Call, region: Region, values: Sequence[Operand]) -> list[Value]:
    return [Call(call.node, region).boxed(value) for value in values]


def _unboxed(region: Region, values: Sequence[Value], like: Sequence[Operand]) -> list[Any]:
    """Graphs pass only tensors, so the numbers among `like` are read back."""
    pairs = zip(values, like, strict=True)
    return [x if isinstance(kind, Value) else region.sizing.scalars(x)[0] for x, kind in pairs]


def _cond(call: Call, condition: Operand, *arguments: Any) -> list[Any]:
    *modules, operands = arguments
    test = _test(call, condition)
    if isinstance(test, Const):
        return _run(modules[not test.value], operands, call.region)
    sides = [call.region.inner() for _ in modules]
    results = [_run(module, operands, side) for module, side in zip(modules, sides, strict=True)]
    tensors = [_tensors(call, side, found) for side, found in zip(sides, results, strict=True)]
    return _unboxed(call.region, call.region.branch(test, sides, tensors), results[0])


def _while_loop(
    call: Call,
    goes_on: torch.fx.GraphModule,
    step: torch.fx.GraphModule,
    initial: Sequence[Operand],
    others: Sequence[Operand],
) -> list[Any]:
    def body(trip: Region, _: Var, carried: list[Value]) -> tuple[list[Value], Value]:
        results = _run(step, [*_unboxed(trip, carried, initial), *others], trip)
        [again] = _tensors(call, trip, _run(goes_on, [*results, *others], trip))
        return _tensors(call, trip, results), again

    [begins] = _run(goes_on, [*initial, *others], call.region)
    final = call.region.loop(None, _test(call, begins), _tensors(call, call.region, initial), body)
    return _unboxed(call.region, final, initial)


def _scan(
    call: Call,
    step: torch.fx.GraphModule,
    initial: Sequence[Value],
    sequences: Sequence[Value],
    others: Sequence[Operand],
) -> list[Value]:
    def body(trip: Region, counter: Var, carried: list[Value]) -> tuple[list[Value], None]:
        rows = [take_one(trip.capture(x), counter, 0) for x in sequences]
        return _tensors(call, trip, _run(step, [*carried, *rows, *others], trip)), None

    return call.region.loop(sequences[0].shape[0], TRUE, initial, body)


CONVERTERS[torch.ops.higher_order.scan] = _scan
CONVERTERS[torch.ops.higher_order.map_impl] = lambda call, step, *rest: _scan(call, step, [], *rest)
CONVERTERS[torch.ops.higher_order.cond] = _cond
CONVERTERS[torch.ops.higher_order.while_loop] = _while_loop
