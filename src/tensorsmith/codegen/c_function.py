"""Prints kernels and entries as C functions. A parallel loop becomes a task of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import assert_never

from tensorsmith.codegen.c_expr import CNames, ExprPrinter, Lines
from tensorsmith.codegen.c_support import Support
from tensorsmith.errors import InternalError
from tensorsmith.ir.buffer import Buffer
from tensorsmith.ir.build import as_index
from tensorsmith.ir.expr import Expr, Var
from tensorsmith.ir.program import Entry, Kernel
from tensorsmith.ir.simplify import simplify
from tensorsmith.ir.stmt import (
    NOTHING,
    Allocate,
    Block,
    Check,
    For,
    If,
    Invoke,
    Let,
    Output,
    Prefetch,
    Stmt,
    Store,
    View,
    While,
)
from tensorsmith.ir.traverse import captures, operands

# Hosts call us on threads with small stacks, so anything larger lives in the workspace.
_LARGEST_ON_STACK = 8 << 10


def on_stack(buffer: Buffer) -> bool:
    return isinstance(buffer.nbytes, int) and buffer.nbytes <= _LARGEST_ON_STACK


def kernel_symbol(name: str) -> str:
    return f"kernel_{name}"


class FunctionPrinter:
    """Prints one function, after the tasks that it launches."""

    def __init__(self, support: Support, symbol: str) -> None:
        self._support = support
        self._symbol = symbol
        self._names = CNames()
        self._out = Lines()
        self._tasks: list[str] = []
        self._in_task = False
        self._positions: dict[Buffer | Var, int] = {}

    def prototype(self, kernel: Kernel) -> str:
        return f"int32_t {self._symbol}({self._parameters(kernel.parameters)})"

    def kernel(self, kernel: Kernel) -> str:
        with self._out.braces(self.prototype(kernel)):
            self._statements(kernel.body)
            self._out.add("return 0;")
        return self._text()

    def entry(self, entry: Entry, weights: Buffer | None) -> str:
        self._positions = {parameter: at for at, parameter in enumerate(entry.parameters)}
        with self._out.braces(f"static int32_t {self._symbol}(TSContext* context, TSFrame* frame)"):
            for parameter in entry.parameters:
                if parameter not in set(entry.outputs):
                    self._fetch(parameter)
            if weights is not None:
                self._out.add(f"{self._declare(weights)} = (uint8_t*)frame->weights;")
            self._statements(Block(entry.prologue))
            self._out.add("if (frame->output_sizes) return 0;")
            self._statements(entry.body)
            self._out.add("return 0;")
        return self._text()

    def _text(self) -> str:
        return "\n\n".join([*self._tasks, str(self._out)])

    def _name(self, thing: Buffer | Var) -> str:
        return self._names.of(thing, thing.name)

    def _declare(self, thing: Buffer | Var, qualifier: str = "") -> str:
        if isinstance(thing, Var):
            return f"{self._support.type(thing.dtype)} {self._name(thing)}"
        return f"{self._support.memory_type(thing.dtype)}*{qualifier} {self._name(thing)}"

    def _parameters(self, things: Sequence[Buffer | Var]) -> str:
        return ", ".join(["TSContext* context", *(self._declare(x, " restrict") for x in things)])

    def _fetch(self, parameter: Buffer | Var) -> None:
        member = "real" if parameter.dtype.is_float else "integer"
        member = "data" if isinstance(parameter, Buffer) else member
        source = f"frame->arguments[{self._positions[parameter]}].{member}"
        self._out.add(f"{self._declare(parameter)} = {source};")

    def _printer(self, *roots: Expr) -> ExprPrinter:
        return ExprPrinter(self._support, self._names, self._out, roots)

    def _statements(self, stmt: Stmt) -> None:
        """Print `stmt` in a C block that is already open."""
        for inner in stmt.statements if isinstance(stmt, Block) else (stmt,):
            self._statement(inner)

    def _statement(self, stmt: Stmt) -> None:
        out, expr = self._out, self._printer(*operands(stmt))
        match stmt:
            case Block():
                with out.braces():
                    self._statements(stmt)
            case For(kind="parallel") if not self._in_task:
                self._launch(stmt, expr(stmt.extent))
            case For(var, extent, body):
                self._loop(var, "0", expr(extent, 2), body)
            case While(condition, body):
                with out.braces("for (;;)"):
                    out.add(f"if (!({expr(condition)})) break;")
                    self._statements(body)
            case If(condition, then, otherwise):
                with out.braces(f"if ({expr(condition)})"):
                    self._statements(then)
                if otherwise is not NOTHING:
                    with out.braces("else"):
                        self._statements(otherwise)
            case Let(var, value):
                out.add(f"const {self._declare(var)} = {expr(value)};")
            case Store(buffer, indices, value):
                expr.store(buffer, indices[0], value)
            case Prefetch(buffer, indices):
                # The address may lie outside the buffer, which pointer arithmetic does not allow.
                offset = f"{expr(indices[0], 3)} * {buffer.dtype.size}"
                out.add(f"__builtin_prefetch((void*)((uintptr_t){self._name(buffer)} + {offset}));")
            case Allocate():
                self._allocate(stmt)
            case View(buffer, base, offset):
                address = f"(char*){self._name(base)} + {expr(offset, 3)}"
                out.add(f"{self._declare(buffer)} = (void*)({address});")
            case Check(condition, failure, message, details):
                expr.check(condition, failure, message, details)
            case Invoke(kernel, arguments):
                given = (self._name(a) if isinstance(a, Buffer) else expr(a) for a in arguments)
                out.add(f"TS_TRY({kernel_symbol(kernel)}({', '.join(['context', *given])}));")
            case Output(buffer):
                if buffer not in self._positions:
                    raise InternalError(f"{buffer.name} is not an output of {self._symbol}")
                sizes = ", ".join(expr(as_index(size)) for size in buffer.shape) or "0"
                shape = f"((const int64_t[]){{{sizes}}})"
                out.add(f"TS_TRY(ts_output(context, frame, {self._positions[buffer]}, {shape}));")
                self._fetch(buffer)
            case _:
                assert_never(stmt)

    def _loop(self, var: Var, begin: str, end: str, body: Stmt) -> None:
        name = self._name(var)
        with self._out.braces(f"for (int64_t {name} = {begin}; {name} < {end}; ++{name})"):
            self._statements(body)

    def _allocate(self, stmt: Allocate) -> None:
        buffer, name = stmt.buffer, self._name(stmt.buffer)
        with self._out.braces():
            if on_stack(buffer):
                element = self._support.memory_type(buffer.dtype)
                self._out.add(f"_Alignas(64) {element} {name}[{buffer.elements or 1}];")
                self._statements(stmt.body)
                return
            size = simplify(as_index(buffer.nbytes))
            self._out.add(
                f"{self._declare(buffer)} = ts_push(context, {self._printer(size)(size)});"
            )
            self._out.add(f"if (TS_UNLIKELY(!{name})) return -1;")
            self._statements(stmt.body)
            self._out.add(f"ts_pop(context, {name});")

    def _launch(self, loop: For, count: str) -> None:
        buffers, variables = captures(loop)
        captured: list[Buffer | Var] = [*buffers, *variables]
        names = [self._name(thing) for thing in captured]
        task = f"{self._symbol}_task{len(self._tasks)}"
        caller, self._out, self._in_task = self._out, Lines(), True
        self._out.add(f"struct {task} {{ {' '.join(f'{self._declare(x)};' for x in captured)} }};")
        # Clang honours `restrict` only on parameters, so the loop has a function to itself.
        parameters = f"{self._parameters(captured)}, int64_t begin, int64_t end"
        with self._out.braces(f"TS_INLINE int32_t {task}_loop({parameters})"):
            self._loop(loop.var, "begin", "end", loop.body)
            self._out.add("return 0;")
        parameters = "TSContext* context, const void* closure, int64_t begin, int64_t end"
        with self._out.braces(f"static int32_t {task}({parameters})"):
            members = "".join(f"self->{name}, " for name in names)
            self._out.add(f"const struct {task}* self = closure;")
            self._out.add(f"return {task}_loop(context, {members}begin, end);")
        self._tasks.append(str(self._out))
        self._out, self._in_task = caller, False
        closure = f"(&(struct {task}){{{', '.join(names)}}})"
        self._out.add(f"TS_TRY(ts_parallel(context, {task}, {closure}, {count}));")
