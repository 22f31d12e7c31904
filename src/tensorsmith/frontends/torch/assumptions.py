"""Finds where a program relies on the assumption of tracing that no open size is 0 or 1.

PyTorch keeps no guard for what follows from it. So the comparisons of sizes are noted while it
traces, and the shapes that it worked out are tried afterwards.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeAlias
from unittest.mock import patch

import sympy
import torch
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree

from tensorsmith.frontends.torch.exporting import FAKE_TENSORS, silenced

# A function of formulas over sizes, whose result the traced code could act on.
Decision: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]
# The position of one of the user's arguments, and an axis of it.
Axis: TypeAlias = tuple[int, int]
Numbers: TypeAlias = Mapping[sympy.Symbol, Any]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DECIDING = {
    **{f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("__sym_min__", "__sym_max__"), operator.lt),
    **dict.fromkeys(("__int__", "__index__", "__float__"), lambda number: number),
}


class _Call(NamedTuple):
    """An operator, and what tracing had for its arguments and its results."""

    target: Any
    given: Any
    traced: Any
    # `reshape` copies or not by the sizes. That matters only if either side is written.
    is_view: bool | None


def formula(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def arguments(program: ExportedProgram) -> list[Any]:
    """What tracing had for each of the user's arguments."""
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    return [
        getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in zip(nodes, specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]


def axes(program: ExportedProgram) -> dict[Axis, Any]:
    """The formula for each size of the user's arguments."""
    return {
        (at, axis): formula(size)
        for at, example in enumerate(arguments(program))
        for axis, size in enumerate(getattr(example, "shape", ()))
    }


def example_sizes(program: ExportedProgram) -> Numbers:
    """What each symbol stood for in the examples."""
    sizes = (size for x in arguments(program) for size in getattr(x, "shape", ()))
    return {
        symbol: size.node.shape_env.backed_var_to_val[symbol]
        for size in sizes
        for symbol in sorted(formula(size).free_symbols, key=str)
    }


@contextmanager
def noting_decisions() -> Iterator[list[Decision]]:
    decisions: list[Decision] = []

    def noting(method: Callable[..., Any], decide: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*operands: Any) -> Any:
            # Code that is not being traced only works out shapes and strides.
            if get_proxy_mode() and all(isinstance(x, (int, float, *SYMBOLIC)) for x in operands):
                decisions.append((decide, operands))
            return method(*operands)

        return wrapper

    with ExitStack() as stack:
        for kind, name in itertools.product((torch.SymInt, torch.SymFloat), _DECIDING):
            if method := vars(kind).get(name):
                stack.enter_context(patch.object(kind, name, noting(method, _DECIDING[name])))
        yield decisions


def doubtful_sizes(
    program: ExportedProgram, small: int, decisions: list[Decision]
) -> Iterator[dict[Axis, int]]:
    """For each symbol at whose value `small` `program` may be wrong, the axes that this fixes."""
    usual, formulas, value = example_sizes(program), axes(program), sympy.Integer(small)
    distinct = {(decide, tuple(map(formula, operands))) for decide, operands in decisions}
    trials = {symbol: _trials(program, symbol, size) for symbol, size in usual.items()}
    calls = _distinct_calls(program, usual) if usual else []
    for symbol in usual:
        if value in trials[symbol] and (
            any(_turns(one, symbol, value, trials) for one in distinct)
            or any(
                # A call that needs its context, such as autocast, fails at any size.
                not _holds(call, {**usual, symbol: value}) and _holds(call, usual)
                for symbols, call in calls
                if symbol in symbols
            )
        ):
            own = {axis: x for axis, x in formulas.items() if x.free_symbols == {symbol}}
            yield {axis: int(x.subs(symbol, value)) for axis, x in own.items()}


def _trials(program: ExportedProgram, symbol: sympy.Symbol, usual: Any) -> list[Any]:
    """Some values that `symbol` can have. The first is the example's."""
    least = program.range_constraints[symbol].lower if symbol in program.range_constraints else 0
    return [usual, *(size for size in map(sympy.Integer, range(4)) if least <= 2 or least <= size)]


def _turns(decision: Decision, symbol: sympy.Symbol, small: Any, trials: Numbers) -> bool:
    decide, operands = decision

    def outcome(numbers: Numbers) -> Any:
        try:
            return decide(*(x.xreplace(numbers) for x in operands))
        except (ArithmeticError, TypeError):
            return None

    read = set().union(*(x.free_symbols for x in operands))
    others = list(read & trials.keys() - {symbol})
    settings = itertools.product(*map(trials.__getitem__, others))
    return symbol in read and any(
        outcome({**rest, symbol: small}) != outcome({**rest, symbol: trials[symbol][0]})
        for rest in (dict(zip(others, setting, strict=True)) for setting in settings)
    )


def _distinct_calls(program: ExportedProgram, known: Numbers) -> list[tuple[set[Any], _Call]]:
    """The calls whose sizes have only `known` symbols, with those. Equal layers count once."""
    parts = (x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule))
    nodes: list[Any] = [node for part in parts for node in part.graph.nodes]
    nodes = [x for x in nodes if isinstance(x.target, torch._ops.OpOverload)]
    written = _storages([x.meta.get("val") for x in nodes if x.target._schema.is_mutable])
    calls = {}
    for node in nodes:
        given = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        traced, view = node.meta.get("val"), None
        if node.target.is_view and written & _storages((given, traced)):
            view = _storages(traced) <= _storages(given)
        leaves = pytree.tree_leaves((given, traced))
        sizes = (n for x in leaves for n in getattr(x, "shape", [x]) if isinstance(n, SYMBOLIC))
        used = {symbol for size in sizes for symbol in formula(size).free_symbols}
        if _tensors(traced) and used <= known.keys():
            calls[node.target, repr(given), view] = used, _Call(node.target, given, traced, view)
    return list(calls.values())


def _holds(call: _Call, numbers: Numbers) -> bool:
    """Whether it works at these sizes, and gives what was traced. `x[:2]` and `squeeze` may not."""

    def concrete(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            shape, strides = ([*map(concrete, sizes)] for sizes in (item.shape, item.stride()))
            return torch.empty_strided(shape, strides, dtype=item.dtype)
        if isinstance(item, SYMBOLIC):
            return item.node.pytype(formula(item).xreplace(numbers))
        return item

    try:
        with FakeTensorMode(), silenced(FAKE_TENSORS):
            (args, kwargs), traced = pytree.tree_map(concrete, (call.given, call.traced))
            found = call.target(*args, **kwargs)
    except Exception as error:
        # Types do not change with sizes. PyTorch's rule for upsampling an empty batch has that bug.
        return isinstance(error, TypeError)
    is_view = _storages(found) <= _storages(args)
    has_shapes = [x.shape for x in _tensors(found)] == [x.shape for x in _tensors(traced)]
    return has_shapes and (call.is_view in (None, is_view) or 0 in numbers.values())


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _storages(tree: Any) -> set[int]:
    return {x.untyped_storage()._cdata for x in _tensors(tree) if x.layout is torch.strided}
