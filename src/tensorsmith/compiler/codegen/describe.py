"""Writes the description that a library carries."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorsmith._version import __version__
from tensorsmith.common.target import Target
from tensorsmith.compiler.codegen.c_function import on_stack
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.expr import Call, Dim, Var
from tensorsmith.compiler.ir.intrinsics import FRESH_SEED
from tensorsmith.compiler.ir.names import Names
from tensorsmith.compiler.ir.printer import Printer
from tensorsmith.compiler.ir.program import Entry, Program
from tensorsmith.compiler.ir.sizes import normal, static_shape
from tensorsmith.compiler.ir.stmt import Allocate, For, HostCall, Invoke, Let, Reserve, Stmt
from tensorsmith.compiler.ir.traverse import bodies, walk_stmt


def describe(program: Program, target: Target, source: Mapping[str, Any]) -> dict[str, Any]:
    source = dict(source)
    labels = source.pop("labels", {})
    least, *upgrades = ({"cpu": p.name, "features": list(p.features)} for p in target.levels)
    return {
        "compiler": f"tensorsmith {__version__}",
        "target": {
            "triple": target.triple,
            **least,
            **({"upgrades": upgrades} if upgrades else {}),
            **({"device": target.kind} if target.gpu else {}),
        },
        "functions": [
            _function(entry, program, target, labels.get(entry.name, {}))
            for entry in program.entries
        ],
        "weight_bytes": program.weights.nbytes if program.weights else 0,
        "source": source,
    }


class _OwnNames(Names):
    """Names as they were given. Only where two sizes have the same does one get a number."""

    def spell(self, wish: str) -> str:
        return wish


def _function(
    entry: Entry, program: Program, target: Target, labels: Mapping[str, Any]
) -> dict[str, Any]:
    outputs = set(entry.outputs)
    numbered = list(enumerate(entry.parameters))
    shared, private = _workspace(entry, program, target)
    printer = Printer(_OwnNames())
    printer.exprs(p for p in entry.parameters if isinstance(p, Var))  # Scalars keep their names.
    return {
        "name": entry.name,
        "inputs": [
            _parameter(p, at, printer) | ({"optional": True} if p in entry.defaults else {})
            for at, p in numbered
            if p not in outputs
        ],
        "outputs": [
            _parameter(p, at, printer) | ({"labels": labels[p.name]} if p.name in labels else {})
            for at, p in numbered
            if p in outputs
        ],
        **(_state(entry) if entry.state else {}),
        "pure": _is_pure(entry, program),
        "workspace_bytes": shared,
        "workspace_bytes_per_thread": private,
    }


def _state(entry: Entry) -> dict[str, Any]:
    pairs = {before.name: after.name for before, after in entry.state.items()}
    changed = {buffer.name: entry.outermost.get(buffer, 0) for buffer in entry.in_place}
    return {"state": pairs, "in_place": changed}


def _is_pure(entry: Entry, program: Program) -> bool:
    """Whether it draws no random numbers and calls no code but ours, so calls may be merged."""
    pending, kernels = [entry.body], {kernel.name: kernel.body for kernel in program.kernels}
    while pending:
        for stmt in walk_stmt(pending.pop()):
            match stmt:
                case HostCall():
                    return False
                case Let(_, Call(_, function)) if function == FRESH_SEED:
                    return False
                case Invoke(name) if name in kernels:
                    pending.append(kernels.pop(name))
    return True


def _parameter(parameter: Buffer | Var, position: int, printer: Printer) -> dict[str, Any]:
    shape = None
    if isinstance(parameter, Buffer):
        shape = [size if isinstance(size, int) else printer.expr(size) for size in parameter.shape]
    dtype = str(parameter.dtype.stored)
    return {"name": parameter.name, "dtype": dtype, "shape": shape, "position": position}


def _workspace(entry: Entry, program: Program, target: Target) -> tuple[int | None, int | None]:
    """Bytes that one call takes, and that each thread adds. None depends on the call's sizes.

    The runtime keeps a block for each depth of nested allocation, as large as its largest use.
    """
    kernels = {kernel.name: kernel for kernel in program.kernels}
    uses: dict[bool, dict[int, list[Dim]]] = {False: {}, True: {}}
    pending: list[tuple[Stmt, bool, int]] = [(entry.body, False, 0)]
    visited: set[tuple[str, int]] = set()
    while pending:
        stmt, in_task, depth = pending.pop()
        match stmt:
            case Allocate(buffer) if target.gpu or not on_stack(buffer):
                uses[in_task].setdefault(depth, []).append(normal(buffer.nbytes))
                depth += 1
            case Reserve():
                return None, None
            case For(kind="parallel") if not in_task:
                in_task, depth = True, 0
            case Invoke(name) if name in kernels and (name, depth) not in visited:
                visited.add((name, depth))
                pending.append((kernels[name].body, in_task, depth))
        pending.extend((body, in_task, depth) for body in bodies(stmt))

    def total(depths: dict[int, list[Dim]]) -> int | None:
        known = [sizes for sizes in map(static_shape, depths.values()) if sizes]
        return sum(map(max, known)) if len(known) == len(depths) else None

    return total(uses[False]), total(uses[True])
