"""The sizes that a program was traced for.

Tracing follows one path through Python. At other sizes the graph may be wrong, so the library
checks what `ExportedProgram.module()` would.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.compiler.graph.graph import Value
from tensorsmith.compiler.ir.build import all_of, any_of, as_index
from tensorsmith.compiler.ir.expr import Dim
from tensorsmith.compiler.ir.stmt import verbatim
from tensorsmith.frontends.torch.assumptions import formula
from tensorsmith.frontends.torch.converters.scalars import FUNCTIONS

# It takes what `Sizing.require` does.
Require = Callable[..., None]

_SIZE = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_SYNTAX = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CALLS = {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "abs": operator.abs,
    "round": round,
    "float": torch.sym_float,
    "torch.sym_float": torch.sym_float,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
}


def require_guards(
    program: torch.export.ExportedProgram, inputs: Mapping[str, Any], require: Require
) -> None:
    """`inputs` are the values of the user's arguments, in order, by the names of placeholders."""
    for code in program._guards_code:
        # A library's inputs are dense, whatever the examples were.
        if "stride()" not in code and "storage_offset()" not in code:
            _require_guard(code, inputs, require)


def require_ranges(
    program: torch.export.ExportedProgram, inputs: Mapping[str, Any], require: Require
) -> None:
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    axes = [
        (value, axis, formula(traced))
        for name, value in inputs.items()
        if isinstance(value, Value)
        for axis, traced in enumerate(getattr(examples[name], "shape", ()))
    ]
    symbols: dict[str, Dim] = {}
    for value, axis, expr in sorted(axes, key=lambda entry: not entry[2].is_Symbol):
        size, what = value.shape[axis], verbatim(f"axis {axis} of {value.name!r}")
        if bounds := program.range_constraints.get(expr):
            # Tracing assumes that no size is 0 or 1. Where that matters, the size has its own case.
            if bounds.lower > 2:
                least = int(bounds.lower)
                require(size >= least, f"{what} is {{}}, but must be at least {least}", size)
            if bounds.upper.is_Integer:
                most = int(bounds.upper)
                require(size <= most, f"{what} is {{}}, but must be at most {most}", size)
        for symbol in expr.free_symbols:
            if str(symbol) not in symbols:
                # A derived `Dim` is a multiple of its root, plus an offset.
                offset, factor = int(expr.subs(symbol, 0)), int(expr.coeff(symbol))
                symbols[str(symbol)] = (size - offset) // factor
        wanted = evaluate(ast.parse(str(expr), mode="eval").body, symbols)
        message = f"{what} is {{}}, but the program was exported for {{}}"
        require(size == wanted, message, size, wanted)


def _require_guard(code: str, inputs: Mapping[str, Any], require: Require) -> None:
    sizes: dict[str, Dim] = {}
    shown: dict[str, str] = {}

    def name(match: re.Match[str]) -> str:
        value, identifier = _argument(match[1], inputs), f"size{len(sizes)}"
        sizes[identifier] = value.shape[int(match[2])]
        shown[identifier] = f"{value.name}.shape[{match[2]}]"
        return identifier

    try:
        text = _SIZE.sub(name, code)
        condition = evaluate(ast.parse(text, mode="eval").body, sizes)
    except (KeyError, IndexError, SyntaxError):
        raise UnsupportedError(
            f"the program holds only if {code}, which cannot be checked",
            hint="export it with fewer dynamic sizes",
        ) from None
    readable = re.sub(r"size\d+", lambda match: shown[match[0]], text)
    require(condition, verbatim(f"the program was exported for sizes with {readable}"))


def _argument(path: str, inputs: Mapping[str, Any]) -> Any:
    """A placeholder's name is the path to its argument, joined by underscores."""
    first, *rest = re.findall(r"[a-z0-9_]+", path.lower())
    if first == "flat_args":
        return list(inputs.values())[int(rest[0])]
    name = "_".join([first, *rest])
    return inputs[name if name in inputs else "_".join(rest)]


def evaluate(tree: ast.expr, sizes: Mapping[str, Dim]) -> Any:
    """A formula of PyTorch's over `sizes`. What is unknown in it raises a `KeyError`."""

    def of(*parts: ast.expr) -> list[Any]:
        return [evaluate(part, sizes) for part in parts]

    match tree:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return as_index(sizes[name])
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return FUNCTIONS[_SYNTAX[type(op)]](*of(left, right))
        case ast.UnaryOp(op, operand):
            return FUNCTIONS[_SYNTAX[type(op)]](*of(operand))
        case ast.BoolOp(op, values):
            return (all_of if isinstance(op, ast.And) else any_of)(*of(*values))
        case ast.Call(function, arguments):
            apply, values = FUNCTIONS[_CALLS[ast.unparse(function)]], of(*arguments)
            return reduce(apply, values) if values[1:] else apply(*values)
    raise KeyError(ast.unparse(tree))
