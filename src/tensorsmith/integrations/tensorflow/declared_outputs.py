"""Reads and checks what a user says of a function's outputs: `output_dtype` and `output_shape`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, ShapeError
from tensorsmith.runtime.description import Parameter


def _for_each(outputs: Sequence[Parameter], given: Any, key: str) -> Sequence[Any]:
    if not isinstance(given, list | tuple) or len(given) != len(outputs):
        names = ", ".join(output.name for output in outputs)
        raise ArgumentError(f"{key} must be a list with an item for each output ({names})")
    return given


def require_dtypes(outputs: Sequence[Parameter], given: Any) -> None:
    dtypes = given if isinstance(given, list | tuple) else [given] * len(outputs)
    for output, dtype in zip(outputs, _for_each(outputs, dtypes, "output_dtype"), strict=True):
        try:
            name = output.dtype if dtype is None else tf.as_dtype(dtype).name
        except TypeError:
            raise ArgumentTypeError(f"output_dtype is {dtype!r}, which is no dtype") from None
        if name != output.dtype:
            raise ArgumentTypeError(
                f"output_dtype is {name}, but output {output.name!r} is {output.dtype}"
            )


def read_shapes(outputs: Sequence[Parameter], given: Any) -> list[Any]:
    if given is None:
        return []
    shapes = _for_each(outputs, given if outputs[1:] else [given], "output_shape")
    return [_shape(output, shape) for output, shape in zip(outputs, shapes, strict=True)]


def _shape(output: Parameter, given: Any) -> Any:
    """A tensor, an array, or a list that has tensors in it."""
    given = _value(given)
    if _is_integer_tensor(given):
        return given
    if isinstance(given, np.ndarray | np.integer):
        given = given.reshape(-1).tolist()
    is_list = isinstance(given, list | tuple | tf.TensorShape)
    sizes = list(map(_value, given if is_list else [None]))
    for size in sizes:
        if _is_integer_tensor(size) and not size.shape.rank:
            continue
        if not isinstance(size, int | np.integer):
            raise ArgumentTypeError(
                f"output_shape is {given!r}",
                hint="give a list of integers and scalar integer tensors, or an integer tensor",
            )
        if not 0 <= size < 2**63:
            raise ShapeError(f"output_shape has the impossible size {size}")
    if len(sizes) != len(output.shape or ()):
        raise ShapeError(f"output_shape has {len(sizes)} axes, but the output is {output}")
    return sizes if any(map(tf.is_tensor, sizes)) else np.array(sizes, np.int64)


def _value(item: Any) -> Any:
    """An eager tensor cannot change, so its contents are as good."""
    return item.numpy() if isinstance(item, tf.Tensor) and not tf.is_symbolic_tensor(item) else item


def _is_integer_tensor(item: Any) -> bool:
    return bool(tf.is_tensor(item) and item.dtype.is_integer)


def shape_tensor(shape: Any) -> Any:
    if isinstance(shape, list):
        return tf.stack([tf.cast(n, tf.int64) if tf.is_tensor(n) else np.int64(n) for n in shape])
    if isinstance(shape, np.ndarray):
        return tf.constant(shape)
    return shape if shape.dtype in (tf.int32, tf.int64) else tf.cast(shape, tf.int64)
