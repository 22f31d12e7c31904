"""Plugins as TensorFlow operators. A graph carries the library that each call was compiled to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tensorflow as tf

from tensorsmith.common.errors import Error, ShapeError
from tensorsmith.integrations.tensorflow.op_module import Module, as_op_error
from tensorsmith.plugins.plugin_operator import PluginOperator, Types


def adapt(operator: PluginOperator) -> Callable[..., Any]:
    """A function of the inputs, and of the attributes by name."""
    function_of = cache(lambda library: Module(library)["main"])

    def call(*inputs: Any, **attributes: Any) -> Any:
        tensors = list(map(tf.convert_to_tensor, inputs))
        try:
            types, encoded = _types(operator, tensors), operator.encode(attributes)
            target = "cuda" if any("GPU" in x.device for x in tensors) else "cpu"
            results = function_of(operator.library(types, encoded, target))(*tensors)
            if not tf.executing_eagerly():
                # The library may be open in sizes that this graph knows.
                known = operator.model(types, encoded).outputs.values()
                for result, value in zip(tf.nest.flatten(results), known, strict=True):
                    result.set_shape([n if isinstance(n, int) else None for n in value.shape])
        except Error as error:
            raise as_op_error(error) from None
        return results

    call.__name__ = operator.name
    return tf.autograph.experimental.do_not_convert(call)  # type: ignore[no-any-return]


def _types(operator: PluginOperator, tensors: Sequence[Any]) -> Types:
    if any(x.shape.rank is None for x in tensors):
        raise ShapeError(
            f"{operator.name} needs the ranks of its inputs", hint="use tf.ensure_shape"
        )
    return tuple(
        (
            x.dtype.base_dtype.name,
            tuple(f"input{at}.{axis}" if n is None else n for axis, n in enumerate(x.shape)),
        )
        for at, x in enumerate(tensors)
    )
