"""Modules and their functions: what Python programs call."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tensorsmith.errors import ArgumentTypeError, UnknownNameError
from tensorsmith.files import StrPath, open_file, replacing
from tensorsmith.runtime import abi
from tensorsmith.runtime.arguments import Arguments, numpy_dtype
from tensorsmith.runtime.description import Parameter, Signature, read_description, signatures
from tensorsmith.runtime.loader import Instance


class _Image:
    """An open library file, loaded when first needed. Functions keep it alive."""

    def __init__(self, file: BinaryIO, label: StrPath, threads: int | None) -> None:
        weakref.finalize(self, file.close)
        self.file = file
        self.description = read_description(file, label)
        self._label = label
        self._threads = threads
        self._instance: Instance | None = None
        self._loading = threading.Lock()

    @property
    def instance(self) -> Instance:
        if self._instance is None:
            with self._loading:
                if self._instance is None:
                    self._instance = Instance(
                        self.file, self._label, self.description, self._threads
                    )
        return self._instance


class Function:
    """A compiled function.

    Called with its inputs and then its outputs, it fills the outputs. Called with inputs only, it
    returns new arrays: one, or a tuple of several.
    """

    def __init__(self, image: _Image, number: int, signature: Signature) -> None:
        self._image = image
        self._number = number
        self._signature = signature
        self.name: str = signature.name
        self.inputs: tuple[Parameter, ...] = signature.inputs
        self.outputs: tuple[Parameter, ...] = signature.outputs

    def __repr__(self) -> str:
        return f"<tensorsmith.Function {self._signature}>"

    def __call__(self, *arguments: Any) -> Any:
        signature = self._signature
        if len(arguments) == len(signature.parameters):
            return self._call(Arguments(arguments, signature.parameters, signature.is_output), None)
        if len(arguments) != len(self.inputs):
            raise ArgumentTypeError(
                f"{signature} takes {len(self.inputs)} inputs, alone or with "
                f"{len(self.outputs)} outputs, got {len(arguments)} arguments"
            )
        results = self._produce(arguments)
        return results[0] if len(results) == 1 else tuple(results)

    def _call(self, arguments: Arguments, allocator: abi.Allocator | None) -> None:
        instance, values = self._image.instance, arguments.values
        if instance.library.call(instance.handle, self._number, values, len(values), allocator):
            raise instance.library.error()

    def _produce(self, inputs: Sequence[Any]) -> list[NDArray[Any]]:
        results: dict[int, NDArray[Any]] = {}

        def allocate(_user: int, output: int, _dtype: Any, ndim: int, shape: Any) -> int | None:
            try:
                results[output] = np.empty(shape[:ndim], numpy_dtype(self.outputs[output].dtype))
            except (MemoryError, ValueError):
                return None
            return results[output].ctypes.data

        arguments = Arguments(inputs, self.inputs, [False] * len(inputs))
        self._call(arguments, abi.Allocator(abi.Allocate(allocate)))
        return [results[at] for at in range(len(self.outputs))]


class Module:
    """A compiled library. `functions` maps names to functions, and so does `module[name]`."""

    def __init__(self, file: BinaryIO, label: StrPath, threads: int | None = None) -> None:
        self._image = _Image(file, label, threads)
        self.functions: Mapping[str, Function] = _Functions(
            (name, Function(self._image, number, signature))
            for number, (name, signature) in enumerate(signatures(self._image.description).items())
        )

    def __repr__(self) -> str:
        return f"<tensorsmith.Module with {', '.join(self.functions)}>"

    @property
    def entry_name(self) -> str:
        """The function that `run` and calling the module use."""
        return "main" if "main" in self.functions else next(iter(self.functions))

    @property
    def threads(self) -> int:
        """How many threads a call may use."""
        instance = self._image.instance
        return int(instance.library.threads(instance.handle))

    def __getitem__(self, name: str) -> Function:
        return self.functions[name]

    def __call__(self, *arguments: Any) -> Any:
        return self[self.entry_name](*arguments)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Run the entry function on named inputs. The results are new arrays, in its order."""
        function = self[self.entry_name]
        expected = f"the inputs are {', '.join(map(str, function.inputs)) or 'none'}"
        if not isinstance(inputs, Mapping):
            kind = type(inputs).__name__
            raise ArgumentTypeError(f"run takes a dict of named inputs, got {kind}", hint=expected)
        names = [parameter.name for parameter in function.inputs]
        if unknown := [name for name in inputs if name not in names]:
            raise UnknownNameError(f"there is no input {unknown[0]!r}", hint=expected)
        if missing := [name for name in names if name not in inputs]:
            raise UnknownNameError(f"the input {missing[0]!r} is missing", hint=expected)
        results = function._produce([inputs[name] for name in names])
        return {p.name: result for p, result in zip(function.outputs, results, strict=True)}

    def export_library(self, path: StrPath) -> None:
        """Write the library to `path`. A file already there stays whole until the new one is."""
        source = self._image.file.fileno()
        with replacing(path, mode=0o777) as file:
            while chunk := os.pread(source, 1 << 22, file.tell()):
                file.write(chunk)


class _Functions(dict[str, Function]):
    def __missing__(self, name: str) -> Function:
        hint = f"the functions are {', '.join(self)}"
        raise UnknownNameError(f"there is no function {name!r}", hint=hint)


def load_module(path: StrPath, *, threads: int | None = None) -> Module:
    """Load a compiled library. By default it uses one thread per core that the process may use."""
    module = Module(open_file(path), path, threads)
    _ = module.threads  # A library that cannot run here fails now, not at the first call.
    return module
