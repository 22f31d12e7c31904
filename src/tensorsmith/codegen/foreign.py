"""Finds the foreign code that a program calls, and writes those calls."""

from __future__ import annotations

from pathlib import Path

from tensorsmith.codegen.toolchain import Toolchain
from tensorsmith.ir.foreign import ForeignCode
from tensorsmith.ir.program import Program
from tensorsmith.ir.stmt import HostCall
from tensorsmith.ir.traverse import walk_stmt


def foreign_code(program: Program) -> list[ForeignCode]:
    statements = (s for f in (*program.kernels, *program.entries) for s in walk_stmt(f.body))
    return list(dict.fromkeys(s.code for s in statements if isinstance(s, HostCall) and s.code))


def foreign_objects(program: Program, toolchain: Toolchain) -> list[Path]:
    return list({path: 0 for code in foreign_code(program) for path in code.objects(toolchain)})


def foreign_libraries(program: Program, toolchain: Toolchain) -> list[Path]:
    return list({path: 0 for code in foreign_code(program) for path in code.libraries(toolchain)})


def call_lines(name: str, values: str, count: int) -> list[str]:
    """The statements, for a block of their own, that call `name` with an array of `TSValue`."""
    return [
        f"extern int32_t {name}(const TSValue*, int32_t, TSError*);",
        "TSError ts_error;",
        f"if (TS_UNLIKELY({name}({values}, {count}, &ts_error)))",
        "  return ts_fail(context, ts_error.kind, ts_error.message, 0);",
    ]
