"""A compiled function as a Keras layer."""

from __future__ import annotations

import base64
from typing import Any

import keras

from tensorsmith.common.errors import ArgumentTypeError, UnsupportedError
from tensorsmith.integrations import libraries
from tensorsmith.integrations.tensorflow.op_module import Function, Module


class Layer(keras.layers.Layer):  # type: ignore[misc]
    """Applies `function` to a tensor, or to a list of them. A saved model holds the library.

    Loading it runs native code, so the class is not registered: name it in `custom_objects`.
    """

    def __init__(self, function: Function, **options: Any) -> None:
        if not isinstance(function, Function):
            kind = type(function).__name__
            raise ArgumentTypeError(f"expected a function of a Module, got {kind}")
        super().__init__(**{"autocast": False, **options})
        self.function = function
        self.supports_jit = False

    def call(self, inputs: Any) -> Any:
        return self.function(*inputs) if isinstance(inputs, list | tuple) else self.function(inputs)

    def get_config(self) -> dict[str, Any]:
        module, shapes = self.function._module, self.function._shapes
        if not self.function._is_static:
            raise UnsupportedError("Keras cannot save an output_shape that holds tensors")
        return {
            **super().get_config(),
            "library": base64.b64encode(libraries.contents(module._library)).decode(),
            "threads": module._threads,
            "function": self.function.__name__,
            "shapes": [shape.tolist() for shape in shapes],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Layer:
        options = dict(config)
        library = libraries.load_contents(base64.b64decode(options.pop("library")))
        module, shapes = Module(library, threads=options.pop("threads")), options.pop("shapes")
        shape = shapes[0] if len(shapes) == 1 else shapes or None
        return cls(module.func(options.pop("function"), output_shape=shape), **options)
