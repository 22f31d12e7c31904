"""TensorFlow Lite's branches, loops and variables, and the lists of tensors that loops fill."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorsmith.common.errors import ModelError, UnsupportedError
from tensorsmith.compiler import ops
from tensorsmith.compiler.graph.control_flow import Region
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import as_condition
from tensorsmith.compiler.ir.expr import Const, Expr, Var
from tensorsmith.compiler.ir.sizes import product, same_size
from tensorsmith.compiler.ops import creation, indexing, movement
from tensorsmith.compiler.ops.validate import require_rank
from tensorsmith.frontends.tflite.model_file import Operator
from tensorsmith.frontends.tflite.step import EmptyList, Handle, Item, Step, converts


def _items(step: Step, first: int = 0) -> list[Item]:
    return list(map(step.item, range(first, len(step.items))))


def _tensors(items: Sequence[Item], count: int) -> list[Value]:
    tensors = [item for item in items if isinstance(item, Value)]
    if not len(tensors) == len(items) == count:
        raise UnsupportedError(f"a subgraph does not give the {count} real tensors that it should")
    return tensors


def _flag(items: Sequence[Item]) -> Value:
    (flag,) = _tensors(items, 1)
    if flag.dtype.kind != "bool" or not same_size(product(flag.shape), 1):
        raise ModelError("its condition is not one boolean")
    return flag


def _test(step: Step, items: Sequence[Item]) -> Expr:
    return step.sizing.decide(as_condition(step.sizing.scalars(_flag(items))[0]))


@converts("STABLEHLO_COMPOSITE", as_stored=True)
def _composite(step: Step) -> Any:
    return step.frame.call(step["body"], _items(step), step.frame.region)


@converts("IF", as_stored=True)
def _if(step: Step) -> Any:
    frame, test, operands = step.frame, _test(step, [step.item(0)]), _items(step, 1)
    if isinstance(test, Const):
        return frame.call(step["then" if test.value else "otherwise"], operands, frame.region)
    sides, count = [frame.region.inner(), frame.region.inner()], len(step.operator.outputs)
    results = [
        _tensors(frame.call(step[name], operands, side), count)
        for name, side in zip(("then", "otherwise"), sides, strict=True)
    ]
    return frame.region.branch(test, sides, results)


@converts("WHILE", as_stored=True)
def _while(step: Step) -> Any:
    """Everything that the body reads is passed around the loop. Only what changes is carried."""
    frame, initial, body = step.frame, _items(step), step.frame.model.subgraph(step["body"])
    if not len(initial) == len(body.inputs) == len(body.outputs):
        raise ModelError("its body does not take and give as many tensors as it has")
    changing = [at for at, x in enumerate(body.inputs) if x is not body.outputs[at]]
    if any(isinstance(initial[at], EmptyList) for at in changing):
        # A trip that is thrown away shows what the lists will hold.
        after = frame.call(step["body"], initial, frame.region.inner())
        for at in changing:
            if isinstance(empty := initial[at], EmptyList) and isinstance(x := after[at], Value):
                initial[at] = _zeros(step, empty, x.shape[1:], x)

    def merged(values: Sequence[Value]) -> list[Item]:
        return list((dict(enumerate(initial)) | dict(zip(changing, values, strict=True))).values())

    def trip(region: Region, _: Var, carried: list[Value]) -> tuple[list[Value], Value]:
        results = frame.call(step["body"], merged(carried), region)
        again = _flag(frame.call(step["condition"], results, region))
        return _tensors([results[at] for at in changing], len(changing)), again

    begins = _test(step, frame.call(step["condition"], initial, frame.region))
    carried = _tensors([initial[at] for at in changing], len(changing))
    return merged(frame.region.loop(None, begins, carried, trip))


def variable_name(handle: Operator) -> str:
    parts = (bytes(handle.options[part]).decode(errors="replace") for part in ("container", "name"))
    return "/".join(filter(None, parts)) or handle.label


def _variable(step: Step) -> str:
    if not isinstance(handle := step.item(0), Handle):
        raise ModelError("its input is not a variable")
    return handle.name


@converts("CALL_ONCE")
def _call_once(step: Step) -> Any:
    """It gives variables their first values, which was done before anything else."""
    if step.frame.depth:
        raise UnsupportedError("it is inside a subgraph")
    return []


@converts("VAR_HANDLE")
def _var_handle(step: Step) -> Any:
    return Handle(variable_name(step.operator))


@converts("READ_VARIABLE", as_stored=True)
def _read_variable(step: Step) -> Any:
    if (name := _variable(step)) not in step.frame.variables:
        raise ModelError(f"the variable {name!r} has no value", hint="convert from a SavedModel")
    return step.frame.region.capture(step.frame.variables[name])


@converts("ASSIGN_VARIABLE", as_stored=True)
def _assign_variable(step: Step) -> Any:
    if step.frame.region.outer or step.tensor(0) not in step.frame.producers:
        raise UnsupportedError("a variable cannot be assigned in a branch, a loop or a call")
    step.frame.variables[_variable(step)] = step.input(1)
    return []


def _zeros(step: Step, empty: EmptyList, shape: Sequence[Any], like: Value) -> Value:
    result: Value = step.graph.call(creation.full, (empty.length, *shape), 0, like.dtype)
    return result


def _list(step: Step) -> Value:
    if isinstance(step.item(0), EmptyList):
        raise UnsupportedError("it reads a list of tensors that nothing has filled")
    require_rank(items := step.input(0), "a list", 1, float("inf"))
    return items


@converts("FlexTensorListReserve")
def _list_reserve(step: Step) -> Any:
    return EmptyList(*step.sizes(1, 1))


@converts("FlexTensorListFromTensor", "FlexTensorListStack")
def _list_of_tensor(step: Step) -> Any:
    return _list(step)


@converts("FlexTensorListGetItem")
def _list_get_item(step: Step) -> Any:
    return ops.gather(_list(step), step.input(1, 0), 0, from_end=False)


@converts("FlexTensorListSetItem")
def _list_set_item(step: Step) -> Any:
    before, item = step.item(0), step.input(2)
    items = _zeros(step, before, item.shape, item) if isinstance(before, EmptyList) else _list(step)
    return indexing.scatter_nd(items, ops.reshape(step.input(1), (1, 1)), movement.stack([item]))
