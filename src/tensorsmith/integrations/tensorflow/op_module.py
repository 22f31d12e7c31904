"""A library and its functions, as TensorFlow programs see them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tensorsmith.common.errors import (
    ArgumentTypeError,
    Error,
    MissingFileError,
    UnknownNameError,
    UnsupportedError,
    originating_in,
)
from tensorsmith.common.files import StrPath
from tensorsmith.integrations import libraries
from tensorsmith.integrations.shapes import Traced, derived_shapes, exact_shapes, require_fit
from tensorsmith.integrations.tensorflow.declared_outputs import (
    read_shapes,
    require_dtypes,
    shape_tensor,
)
from tensorsmith.integrations.tensorflow.native import OPERATORS
from tensorsmith.runtime import abi
from tensorsmith.runtime import module as runtime
from tensorsmith.runtime.arguments import Arguments
from tensorsmith.runtime.description import Parameter
from tensorsmith.runtime.function import Function as Compiled
from tensorsmith.runtime.loader import require_threads


def as_op_error(error: Error) -> Error:
    """`error`, also as what one of TensorFlow's own operators would raise."""
    kind = tf.errors.FailedPreconditionError
    if isinstance(error, MissingFileError | UnknownNameError):
        kind = tf.errors.NotFoundError
    elif isinstance(error, TypeError | ValueError):
        kind = tf.errors.InvalidArgumentError
    return libraries.also(error, kind, None, None)


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise as_op_error(error) from None


class Module:
    """A compiled library: its path, or what `ts.compile`, `ts.build` or `ts.load_module` gave.

    A graph that calls it holds a copy of it. By default it uses one thread per core.
    """

    def __init__(self, path: StrPath | runtime.Module, *, threads: int | None = None) -> None:
        with _reporting():
            require_threads(threads)
            self._library = libraries.as_module(path)
            description = self._library._image.description
            if description["source"].get("layout") and description["weight_bytes"]:
                raise UnsupportedError(
                    "this library was exported without its weights, and a graph carries one file",
                    hint="export it without `params`",
                )
        self._is_for_cuda = self._library._image.device == "cuda"
        self._threads = threads
        self._digest = libraries.digest(self._library)

    def func(self, name: str, output_dtype: Any = None, output_shape: Any = None) -> Function:
        """The function `name`. By default its outputs' types and shapes come from the library.

        A shape is a list of sizes, which may be scalar tensors, or a tensor of sizes. For several
        outputs, give a list with a type or a shape for each.
        """
        with _reporting():
            return Function(self, self._library[name], output_dtype, output_shape)

    def __getitem__(self, name: str) -> Function:
        return self.func(name)

    def _constant(self) -> Any:
        with tf.device("CPU"):
            array = np.frombuffer(libraries.contents(self._library), np.uint8)
            return tf.constant(array, name="tensorsmith_library")

    _eager_contents = cached_property(_constant)

    def _graph_contents(self) -> Any:
        """The library as a tensor. Functions capture it, and a v1 graph has it once."""
        with tf.init_scope():
            if tf.executing_eagerly():
                return self._eager_contents
            # A collection whose key is no string stays out of checkpoints.
            found = tf.compat.v1.get_collection_ref(("tensorsmith", self._digest))
            if not found:
                found.append(self._constant())
            return found[0]


class Function:
    """A compiled function as an operator. It takes the inputs, and gives a tensor or a tuple."""

    # AutoGraph leaves alone what has this attribute, and here is nothing for it to convert.
    autograph_info__ = None

    def __init__(
        self, module: Module, function: Compiled, output_dtype: Any, output_shape: Any
    ) -> None:
        self._module = module
        self._function = function
        self.__name__ = function.name
        with originating_in(function.name):
            require_dtypes(function.outputs, output_dtype)
            self._shapes = read_shapes(function.outputs, output_shape)
        self._is_static = all(isinstance(shape, np.ndarray) for shape in self._shapes)
        self._input_dtypes = [tf.as_dtype(parameter.dtype) for parameter in function.inputs]
        self._output_dtypes = [tf.as_dtype(parameter.dtype) for parameter in function.outputs]
        kind = "call" if libraries.is_pure(function) else "stateful_call"
        self._operator = getattr(OPERATORS, f"tensorsmith_{kind}{'_cuda' * module._is_for_cuda}")

    def __repr__(self) -> str:
        return f"<TensorFlow operator {self._function._signature}>"

    @property
    def apply(self) -> Function:
        """Another way to call it, as in TVM."""
        return self

    def __call__(self, *inputs: Any) -> Any:
        try:
            outputs = self._call(inputs)
        except Error as error:
            error.origin = self._function.name
            raise as_op_error(error) from None
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _call(self, inputs: Sequence[Any]) -> Any:
        module, parameters = self._module, self._function.inputs
        if len(inputs) != len(parameters):
            inputs = self._function._with_defaults(inputs)
        if len(inputs) != len(parameters):
            names = ", ".join(parameter.name for parameter in parameters)
            raise ArgumentTypeError(f"takes {len(parameters)} inputs ({names}), got {len(inputs)}")
        tensors, scalars, letters = [], [], ""
        for item, parameter, dtype in zip(inputs, parameters, self._input_dtypes, strict=True):
            if parameter.shape is None:
                scalars.append(_scalar(item, parameter))
                letters += "s"
            elif item is None and parameter.optional:
                letters += "d"
            else:
                is_tensor = isinstance(item, tf.Tensor)
                tensors.append(item if is_tensor else tf.convert_to_tensor(item, dtype_hint=dtype))
                letters += "t"
        is_eager = tf.executing_eagerly()
        known = None if is_eager else self._static_shapes(inputs, tensors)
        outputs = self._operator(
            module._eager_contents if is_eager else module._graph_contents(),
            tensors,
            scalars,
            self._eager_shapes if is_eager and self._is_static else self._shape_tensors(),
            self._output_dtypes,
            module._digest,
            self._function.name,
            letters,
            module._threads or 0,
        )
        for output, shape in zip(outputs, known, strict=True) if known else ():
            output.set_shape(shape)
        return outputs

    def _shape_tensors(self) -> list[Any]:
        return [shape_tensor(shape) for shape in self._shapes]

    _eager_shapes = cached_property(_shape_tensors)

    def _static_shapes(self, inputs: Sequence[Any], tensors: Sequence[Any]) -> list[list[Any]]:
        """What is known of the outputs while a graph is built. Wrong inputs fail here already."""
        function, remaining = self._function, iter(tensors)
        traced, is_exact = [], True
        for item, parameter in zip(inputs, function.inputs, strict=True):
            if parameter.shape is None:
                item = tf.get_static_value(item) if tf.is_tensor(item) else item
                item = item.item() if isinstance(item, np.generic | np.ndarray) else item
                is_exact &= item is not None
            elif item is not None:
                tensor = next(remaining)
                has_rank = tensor.shape.rank is not None
                sizes = tensor.shape.as_list() if has_rank else [None] * len(parameter.shape)
                require_fit(parameter, item := Traced(tensor.dtype.base_dtype.name, sizes))
                is_exact &= None not in sizes
            traced.append(item)
        if is_exact and not self._shapes:
            return exact_shapes(function, traced)
        derived = derived_shapes(function, traced)
        # A size that is impossible is reported when the graph runs.
        known = [[None if n is None or n < 0 else n for n in shape] for shape in derived]
        for shape, given in zip(known, self._shapes, strict=False):
            if isinstance(given, list):
                shape[:] = [a if tf.is_tensor(b) else b for a, b in zip(shape, given, strict=True)]
            elif isinstance(given, np.ndarray):
                shape[:] = given.tolist()
        return known


def _scalar(item: Any, parameter: Parameter) -> Any:
    """`item` in 64 bits. The library checks its kind and its range."""
    if not tf.is_tensor(item):
        [value] = Arguments.typed([item], [parameter], [False]).values
        if value.tag == abi.TAG_FLOAT:
            return tf.constant(value.payload.real, tf.float64)
        return tf.constant(value.payload.integer, tf.int64)
    if not (item.dtype.is_floating or item.dtype.is_integer or item.dtype.is_bool):
        raise ArgumentTypeError(
            f"input {parameter.name!r} has dtype {item.dtype.name}, expected {parameter.dtype}"
        )
    return tf.cast(item, tf.float64 if item.dtype.is_floating else tf.int64)
