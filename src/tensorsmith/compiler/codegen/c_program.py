"""A whole program as C: a translation unit per kernel, and one for the entries and their tables."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from tensorsmith.compiler.codegen.c_function import FunctionPrinter, data_type, kernel_symbol
from tensorsmith.compiler.codegen.c_support import Support, quote
from tensorsmith.compiler.codegen.gpu.host_printer import host_code
from tensorsmith.compiler.codegen.library_data import Data
from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.expr import Call, Const, Dim, Var
from tensorsmith.compiler.ir.intrinsics import ARGUMENT_SIZE
from tensorsmith.compiler.ir.program import Entry, Kernel, Program
from tensorsmith.compiler.ir.sizes import format_shape
from tensorsmith.compiler.ir.stmt import Let
from tensorsmith.runtime.description import HEADER, processor_levels

_FFI_PARAMETERS = "void* self, const TSValue* arguments, int32_t count, TSValue* result"


def _unit(support: Support, parts: Sequence[str], header: str = "kernel.h") -> str:
    return "\n\n".join(filter(None, [f'#include "{header}"', support.text(), *parts])) + "\n"


def _printer(support: Support, kernel: Kernel) -> FunctionPrinter:
    return FunctionPrinter(support, kernel_symbol(kernel.name))


def kernels_unit(kernels: Sequence[Kernel]) -> str:
    support = Support()
    return _unit(support, [_printer(support, kernel).kernel(kernel) for kernel in kernels])


def host_unit(program: Program, data: Data, *, with_kernels: bool = False) -> str:
    """The entries and all that the runtime reads. Kernels are only declared, unless asked for."""
    support = Support()
    tables = [_tables(program, data.description), _exports(program, data.description)]
    if data.device:
        return _unit(support, [*host_code(program, data.device, support), *tables], "device.h")
    parts = []
    for level, code in enumerate((program, *program.upgrades)):
        if with_kernels:
            parts += [_printer(support, kernel).kernel(kernel) for kernel in code.kernels]
        else:
            parts += ["\n".join(f"{_printer(support, k).prototype(k)};" for k in code.kernels)]
        for number, entry in enumerate(code.entries):
            printer = FunctionPrinter(support, _entry_symbol(number, level))
            parts.append(printer.entry(entry, code.weights))
    return _unit(support, [*parts, *tables])


def _entry_symbol(number: int, level: int) -> str:
    return f"ts_entry{number}_{level}" if level else f"ts_entry{number}"


def _sizes(shape: Sequence[Dim]) -> str:
    sizes = ", ".join(str(size) if isinstance(size, int) else "-1" for size in shape)
    return f"(const int64_t[]){{{sizes or 0}}}"


def _flag(condition: bool) -> str:
    return "true" if condition else "false"


def _parameter(parameter: Buffer | Var, entry: Entry) -> str:
    head = f"{quote(parameter.name)}, {data_type(parameter.dtype)}"
    if isinstance(parameter, Var):
        return f'{{{head}, -1, 0, "", false, false}}'
    shape = f"{parameter.ndim}, {_sizes(parameter.shape)}, {quote(format_shape(parameter.shape))}"
    flags = f"{_flag(parameter in entry.outputs)}, {_flag(parameter in entry.defaults)}"
    return f"{{{head}, {shape}, {flags}}}"


def _defaults(entry: Entry) -> str:
    optional = [p for p in entry.parameters if isinstance(p, Buffer) and p in entry.defaults]
    items = [
        f"{{{offset}, {_sizes(shape)}}}" for offset, shape in (entry.defaults[p] for p in optional)
    ]
    return f"(const TSDefault[]){{{', '.join(items)}}}" if items else "0"


def _places(entry: Entry) -> str:
    places: dict[Buffer, tuple[int, int]] = {}
    for buffer in entry.in_place:
        axis = entry.outermost.get(buffer, 0)
        places |= {buffer: (-1, axis), entry.state[buffer]: (entry.parameters.index(buffer), axis)}
    rows = (places.get(p, (-1, 0)) if isinstance(p, Buffer) else (-1, 0) for p in entry.parameters)
    return (
        f"(const TSCarried[]){{{', '.join(f'{{{a}, {b}}}' for a, b in rows)}}}" if places else "0"
    )


def _needs_outputs(entry: Entry) -> bool:
    """Whether the entry reads a size from one of its outputs."""
    for stmt in entry.prologue:
        match stmt:
            case Let(_, Call(_, function, (Const(int(position)), _))) if function == ARGUMENT_SIZE:
                if entry.parameters[position] in set(entry.outputs):
                    return True
    return False


def _tables(program: Program, description: dict[str, Any]) -> str:
    lines, levels = [], range(1 + len(program.upgrades))
    for number, entry in enumerate(program.entries):
        lines.append(f"static const TSParameter ts_parameters{number}[] = {{")
        lines += [f"  {_parameter(parameter, entry)}," for parameter in entry.parameters]
        lines.append("};")
    lines.append("static const TSFunction ts_functions[] = {")
    for number, entry in enumerate(program.entries):
        table = f"ts_parameters{number}, {len(entry.parameters)}"
        rest = f"{_flag(_needs_outputs(entry))}, {_defaults(entry)}, {_places(entry)}"
        entries = f"(const TSBody[]){{{', '.join(_entry_symbol(number, at) for at in levels)}}}"
        lines.append(f"  {{{quote(entry.name)}, {entries}, {table}, {rest}}},")
    needs = (level["features"] for level in processor_levels(description)[: len(levels)])
    features = (f"(const char* const[]){{{', '.join([*map(quote, one), '0'])}}}" for one in needs)
    weight_bytes, layout = description["weight_bytes"], description["source"].get("layout")
    weights = "0" if layout and weight_bytes else "ts_weights"
    return "\n".join(
        [
            *lines,
            "};",
            f"static const char* const* const ts_features[] = {{{', '.join(features)}, 0}};",
            "extern const char ts_record[], ts_weights[];",
            "const TSProgram ts_program = {",
            f"  ts_functions, {len(program.entries)}, ts_features, ts_record + {HEADER.size},",
            f"  {weights}, {weight_bytes}, {quote(layout) if layout else 0},",
            "};",
        ]
    )


def _exports(program: Program, description: dict[str, Any]) -> str:
    """The tvm-ffi symbols. `main` is the first function, unless one has that name."""
    numbers = {"main": 0} | {entry.name: at for at, entry in enumerate(program.entries)}
    bodies = {
        "tensorsmith_describe": "ts_ffi_string(ts_program.description, result)",
        "tensorsmith_load_params": "ts_ffi_load_params(arguments, count)",
    }
    for name, number in numbers.items():
        bodies[name] = f"ts_ffi_call({number}, arguments, count)"
        metadata = quote(json.dumps(description["functions"][number]))
        bodies[f"_metadata_{name}"] = f"ts_ffi_string({metadata}, result)"
    return "\n".join(
        f"TS_EXPORT int32_t __tvm_ffi_{name}({_FFI_PARAMETERS}) {{\n  return {body};\n}}"
        for name, body in bodies.items()
    )
