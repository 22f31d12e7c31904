"""The description of a C++ plugin, read from the user's dict and checked."""

from __future__ import annotations

import ast
import itertools
import keyword
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, originating_in
from tensorsmith.common.fields import Field, suggest
from tensorsmith.compiler.ir.dtype import DType, as_dtype

_IDENTIFIER = r"[A-Za-z][A-Za-z0-9_]*"
# The methods of a manager.
_RESERVED = ("get", "items", "keys", "values")
_DTYPES = {
    **{name: name for name in ("bool", "bfloat16", "float16", "float32", "float64")},
    **{
        f"{kind}{bits}{suffix}": f"{kind}{bits}"
        for suffix in ("", "_t")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "char": "uint8",
    "int": "int32",
    "long": "int64",
}
_ATTRIBUTE_TYPES = {
    "bool": "bool",
    "string": "string",
    "size_t": "uint64",
    **{name: _DTYPES[name] for name in ("int", "int32", "long", "int64")},
    **{name: _DTYPES[name] for name in ("float", "float32", "double", "float64")},
}
_COMPUTATION = ("cpu_compute", "cuda_compute")
_MOST_VARIANTS = 256


@dataclass(frozen=True)
class TensorSpec:
    """`dtype` is a key of `support_dtypes`, or the name of a type."""

    name: str
    dtype: str
    ndim: int | None
    layout: str


@dataclass(frozen=True)
class Attribute:
    """`element` is a dtype or "string". Without a `default`, it must be given."""

    name: str
    element: str
    is_list: bool
    default: Any = None

    def convert(self, value: Any) -> Any:
        """`value` as a Python number or string, or a tuple of them."""
        if not self.is_list:
            return self._element(value)
        if not isinstance(value, list | tuple | np.ndarray):
            raise ArgumentTypeError(f"the attribute {self.name!r} is a list, got {value!r}")
        return tuple(map(self._element, value))

    def _element(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if self.element == "string":
            # C takes neither a zero nor half of a surrogate pair.
            if isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value):
                return value
        elif (dtype := as_dtype(self.element)).is_float:
            if isinstance(value, int | float):
                return float(value)
        # ONNX has no boolean attributes, and the arguments of a call are signed.
        elif isinstance(value, int) and dtype.limits[0] <= value <= min(dtype.limits[1], 2**63 - 1):
            return int(value)
        raise ArgumentTypeError(f"the attribute {self.name!r} holds {self.element}, got {value!r}")


@dataclass(frozen=True)
class Extern:
    """The C++ function `name`. `files` has its "header", "source" and "lib", where it has them."""

    name: str
    files: Mapping[str, str]
    path: str


@dataclass(frozen=True)
class Spec:
    """Each of `variants` has a type for every input, output and buffer, in that order."""

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    buffers: tuple[TensorSpec, ...]
    attributes: tuple[Attribute, ...]
    variants: tuple[tuple[DType, ...], ...]
    externs: Mapping[str, Extern]

    def bind(self, given: Mapping[str, Any]) -> tuple[Any, ...]:
        """The value of each attribute, in order."""
        names = [attribute.name for attribute in self.attributes]
        with originating_in(self.name):
            for name in given:
                if name not in names:
                    hint = suggest(name, names)
                    raise ArgumentTypeError(f"there is no attribute {name!r}", hint=hint)
            for attribute in self.attributes:
                if attribute.name not in given and attribute.default is None:
                    raise ArgumentTypeError(f"the attribute {attribute.name!r} is missing")
            return tuple(a.convert(given.get(a.name, a.default)) for a in self.attributes)


def require_name(name: object, field: Field) -> str:
    """The name of an operator becomes an attribute in Python, and part of names in C++."""
    if not isinstance(name, str) or not re.fullmatch(_IDENTIFIER, name):
        hint = "use a letter, then letters, digits and underscores"
        raise ArgumentError(f"{field.path} has a name that no operator can have", hint=hint)
    if keyword.iskeyword(name) or name in _RESERVED:
        raise ArgumentError(f"{field.path} has a name that is reserved")
    return name


def read_spec(name: str, field: Field) -> Spec:
    field.with_keys(
        *("inputs", "outputs", "buffers", "attrs", "support_dtypes", "externs"),
        *("describe", "version"),
    )
    support = {
        variable: [_DTYPES[item.among(_DTYPES)] for item in _some(choices)]
        for variable, choices in field.get("support_dtypes", {}).entries().items()
    }
    lists = _some(field["inputs"]), _some(field["outputs"]), field.get("buffers", []).items()
    inputs, outputs, buffers = (tuple(_tensor(x, support) for x in items) for items in lists)
    tensors, attrs = (*inputs, *outputs, *buffers), field.get("attrs", []).items()
    _require_distinct([item for items in lists for item in items])
    _require_distinct(attrs)
    used = {variable: support[variable] for x in tensors if (variable := x.dtype) in support}
    choices = list(itertools.islice(itertools.product(*used.values()), _MOST_VARIANTS + 1))
    if len(choices) > _MOST_VARIANTS:
        raise field["support_dtypes"].wrong(f"it has more than {_MOST_VARIANTS} combinations")
    variants = dict.fromkeys(
        tuple(as_dtype(dict(zip(used, choice, strict=True)).get(x.dtype, x.dtype)) for x in tensors)
        for choice in choices
    )
    externs = _externs(field["externs"], has_buffers=bool(buffers))
    attributes = tuple(map(_attribute, attrs))
    return Spec(name, inputs, outputs, buffers, attributes, tuple(variants), externs)


def _some(field: Field) -> list[Field]:
    if not field.items():
        raise field.wrong("it needs at least one item")
    return field.items()


def _matching(field: Field, pattern: str, hint: str) -> str:
    if not re.fullmatch(pattern, field.of(str)):
        raise field.wrong(hint)
    return field.of(str)


def _name(field: Field) -> str:
    return _matching(field["name"], _IDENTIFIER, "use a letter, then letters, digits, underscores")


def _require_distinct(fields: Sequence[Field]) -> None:
    names = list(map(_name, fields))
    for at, field in enumerate(fields):
        if names[at] in names[:at]:
            raise field["name"].wrong("another has that name")


def _tensor(field: Field, support: Mapping[str, list[str]]) -> TensorSpec:
    field.with_keys("name", "dtype", "ndim", "layout", "device", "describe")
    # Every tensor lies where the operator runs.
    field.get("device", "default").among(["default"])
    dtype = field["dtype"].among([*support, *_DTYPES])
    layout = _matching(field.get("layout", ""), "[A-Z]*", 'use a letter an axis, as in "NCHW"')
    ndim = field.get("ndim", len(layout) or -1).at_least(-1)
    if layout and ndim != len(layout):
        raise field["ndim"].wrong(f"the layout has {len(layout)} axes")
    stored = dtype if dtype in support else _DTYPES[dtype]
    return TensorSpec(_name(field), stored, None if ndim < 0 else ndim, layout)


def _attribute(field: Field) -> Attribute:
    field.with_keys("name", "type", "default_value", "describe")
    kind = field["type"].among([*_ATTRIBUTE_TYPES, *(f"list({t})" for t in _ATTRIBUTE_TYPES)])
    element = _ATTRIBUTE_TYPES[kind.removeprefix("list(").removesuffix(")")]
    attribute = Attribute(_name(field), element, kind.startswith("list("))
    if "default_value" not in field:
        return attribute
    default = field["default_value"].value
    # TVM's descriptions spell every default as a string.
    if isinstance(default, str) and kind != "string":
        with suppress(ValueError, SyntaxError):
            default = ast.literal_eval({"true": "True", "false": "False"}.get(default, default))
    with originating_in(field["default_value"].path):
        return Attribute(attribute.name, element, attribute.is_list, attribute.convert(default))


def _externs(field: Field, *, has_buffers: bool) -> dict[str, Extern]:
    field.with_keys("infer_output", "infer_buffer", *_COMPUTATION)
    for choices in ["infer_output"], _COMPUTATION, *[["infer_buffer"]] * has_buffers:
        if not any(role in field for role in choices):
            raise ArgumentError(f"{field.path} lacks the key {' or '.join(map(repr, choices))}")
    if "infer_buffer" in field and not has_buffers:
        raise ArgumentError(
            f"{field['infer_buffer'].path} needs the key 'buffers' beside 'externs'"
        )
    return {role: _extern(extern) for role, extern in field.entries().items()}


def _extern(field: Field) -> Extern:
    field.with_keys("name", "header", "source", "lib", "describe")
    name = _matching(field["name"], r"(::)?\w+(::\w+)*", "it must name a C++ function")
    keys = ["header", *(key for key in ("source", "lib") if key in field)]
    files = {key: _matching(field[key], r'[^"\n\0]+', "it must name a file") for key in keys}
    return Extern(name, files, field.path)
