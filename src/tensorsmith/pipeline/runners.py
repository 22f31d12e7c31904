"""A compiled module in the form that a stage's `run_type` asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsmith.measure.comparison import Arrays
from tensorsmith.runtime.module import Module


class Runner:
    """`runnable` is the module itself, an `nn.Module`, or an operator of TensorFlow's."""

    def __init__(self, module: Module, run_type: str) -> None:
        self._function = module["main"]
        self.runnable: Any = module
        self._to_tensor: Callable[[Any], Any] = np.asarray
        self._to_array: Callable[[Any], Any] = np.asarray
        if run_type == "torch":
            from tensorsmith.frontends.torch.call import as_array
            from tensorsmith.integrations import torch
            from tensorsmith.pipeline.torch_original import as_tensor

            self.runnable = torch.Module(self._function)
            self._to_tensor, self._to_array = as_tensor, as_array
        elif run_type == "tensorflow":
            from tensorsmith.integrations import tensorflow

            self.runnable = tensorflow.Module(module)["main"]

    def run(self, batch: Arrays) -> Arrays:
        inputs, outputs = self._function.inputs, self._function.outputs
        results = self.runnable(*(self._to_tensor(batch[p.name]) for p in inputs if not p.optional))
        pairs = zip(outputs, results if outputs[1:] else [results], strict=True)
        return {output.name: self._to_array(result) for output, result in pairs}
