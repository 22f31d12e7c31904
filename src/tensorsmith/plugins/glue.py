"""Writes the C++ that gives a plugin's externs C entry points.

The `infer` entry takes a type and sizes for each input, the attributes, whether it is run time, and
a vector to describe the outputs in. A `compute` entry takes inputs, outputs, attributes, and on
CUDA a stream. There is one for each combination of types.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorsmith.compiler.ir.dtype import DType, as_dtype
from tensorsmith.plugins.sources import Sources
from tensorsmith.plugins.spec import Attribute, Spec

# In the order of plugin_base.h's MetaDataType.
META_TYPES = (
    *("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "unknown"),
    *("bool", "uint16", "uint32", "uint64", "bfloat16"),
)
# From in here, a name is found whether it is global, in our namespace or in TVM's.
_NAMESPACE = "tvm::contrib::msc::plugin"
_GLUE = "::tensorsmith::glue"
_CXX_TYPES = {"float32": "float", "float64": "double", "bool": "bool", "string": "std::string"}


def entry_name(prefix: str, spec: Spec, variant: int | None = None) -> str:
    """The entry that computes one of `spec.variants`, or by default the one that infers."""
    return f"{prefix}_{'infer' if variant is None else f'compute{variant}'}_{spec.name}"


def cuda_name(entry: str) -> str:
    return entry.replace("_compute", "_cuda", 1)


def attribute_headers(specs: Sequence[Spec]) -> dict[str, str]:
    """For each operator, the structure that its externs get as `attrs`."""
    return {
        f"{spec.name}_attr.h": "\n".join(
            [
                '#pragma once\n#include "plugin_base.h"\nnamespace tensorsmith::plugin {',
                f"struct {spec.name}MetaAttr {{",
                _blame(f"spec[{spec.name!r}]['attrs']"),
                *(f"  {_attribute_type(a)} {a.name};" for a in spec.attributes),
                "};\n}\n",
            ]
        )
        for spec in specs
    }


def glue_source(specs: Sequence[Spec], sources: Sources, prefix: str, device: str) -> str:
    roles = ("infer_output", "infer_buffer", f"{device}_compute")
    externs = [spec.externs[role] for spec in specs for role in roles if role in spec.externs]
    headers = dict.fromkeys(sources.name(extern.files["header"]) for extern in externs)
    lines = [f'#include "{name}"' for name in ("plugin_glue.h", *attribute_headers(specs))]
    lines += [f'#include "src/{name}"' for name in headers]
    lines.append(f"namespace {_NAMESPACE} {{")
    for spec in specs:
        lines += _entry(spec, entry_name(prefix, spec), _infer(spec))
        for at, types in enumerate(spec.variants if f"{device}_compute" in spec.externs else ()):
            name = entry_name(prefix, spec, at)
            name = cuda_name(name) if device == "cuda" else name
            lines += _entry(spec, name, _compute(spec, types, device))
    return "\n".join([*lines, "}\n"])


def _blame(key: str) -> str:
    """Has the compiler give a key of the description as the place of an error."""
    return f'#line 1 "{key}"'


def _cxx_type(name: str) -> str:
    if name in _CXX_TYPES:
        return _CXX_TYPES[name]
    return f"::tensorsmith::plugin::{name}" if as_dtype(name).is_float else f"{name}_t"


def _attribute_type(attribute: Attribute) -> str:
    element = _cxx_type(attribute.element)
    return f"std::vector<{element}>" if attribute.is_list else element


def _entry(spec: Spec, name: str, body: Iterator[str]) -> list[str]:
    return [
        f"TS_PLUGIN_ENTRY({name}) {{",
        f'return {_GLUE}::Guard("{spec.name}", ts_error, [&] {{',
        f"{_GLUE}::Reader ts_in(ts_values);",
        *body,
        "});\n}",
    ]


def _read_attributes(spec: Spec) -> str:
    values = ", ".join(f"ts_in.Take<{_attribute_type(a)}>()" for a in spec.attributes)
    return f"const {spec.name}MetaAttr ts_attrs{{{values}}};"


def _inference(spec: Spec, kind: str, count: int, is_runtime: str) -> Iterator[str]:
    extern = spec.externs[f"infer_{kind}"]
    yield _blame(extern.path)
    call = f"{extern.name}(ts_inputs, ts_attrs, {is_runtime})"
    yield f'const auto ts_{kind}s = {_GLUE}::Checked({call}, {count}, "infer_{kind}");'


def _infer(spec: Spec) -> Iterator[str]:
    metas = ", ".join(f'ts_in.Meta("{x.layout}")' for x in spec.inputs)
    yield f"const {_GLUE}::Metas ts_inputs{{{metas}}};"
    yield _read_attributes(spec)
    yield from _inference(spec, "output", len(spec.outputs), "ts_in.Take<bool>()")
    yield f'{_GLUE}::Describe(ts_outputs, ts_in.Tensor<int64_t>(kINT64, ""));'


def _compute(spec: Spec, types: Sequence[DType], device: str) -> Iterator[str]:
    given = (*spec.inputs, *spec.outputs)
    names = [f"ts_tensor{at}" for at in range(len(types))]
    inputs, outputs = names[: len(spec.inputs)], names[len(spec.inputs) : len(given)]
    for name, tensor, dtype in zip(names, given, types, strict=False):
        taken = f'ts_in.Tensor<{_cxx_type(dtype)}>(k{dtype.upper()}, "{tensor.layout}")'
        yield f"{'const ' if name in inputs else ''}auto {name} = {taken};"
    yield _read_attributes(spec)
    stream = ["ts_stream"] if device == "cuda" else []
    if stream:
        yield "const auto ts_stream = reinterpret_cast<cudaStream_t>(ts_in.Take<intptr_t>());"
    yield f"const {_GLUE}::Metas ts_inputs{{{', '.join(inputs)}}};"
    yield from _inference(spec, "output", len(outputs), "true")
    for at, name in enumerate(outputs):
        yield f"{name} = {_GLUE}::Confirmed({name}, ts_outputs[{at}]);"
    if spec.buffers:
        yield from _inference(spec, "buffer", len(spec.buffers), "true")
    for at, (name, dtype) in enumerate(list(zip(names, types, strict=True))[len(given) :]):
        arguments = ", ".join([f"ts_buffers[{at}]", *stream])
        yield f"{_GLUE}::Buffer<{_cxx_type(dtype)}> {name}({arguments});"
    buffers = [f"{name}.tensor" for name in names[len(given) :]]
    extern = spec.externs[f"{device}_compute"]
    yield _blame(extern.path)
    yield f"{extern.name}({', '.join([*inputs, *outputs, *buffers, 'ts_attrs', *stream])});"
    if stream:
        yield f"{_GLUE}::Require(cudaGetLastError());"
