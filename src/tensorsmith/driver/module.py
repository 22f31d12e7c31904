"""What `compile` and `build` return: a module that also shows how it was made."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from tensorsmith.codegen.c_program import host_unit
from tensorsmith.codegen.cache import Cache, content_key, scratch_folder
from tensorsmith.codegen.data import Data, Weights
from tensorsmith.codegen.describe import describe
from tensorsmith.codegen.export import export, is_embeddable
from tensorsmith.codegen.gpu.compile import compile_device_code, device_compiler_key
from tensorsmith.codegen.gpu.image import DeviceImage
from tensorsmith.codegen.link import link_library
from tensorsmith.codegen.toolchain import Toolchain, toolchain_key
from tensorsmith.driver.export import split_graph, split_weights
from tensorsmith.driver.refusals import refusing_by_name
from tensorsmith.errors import ArgumentError, accessing
from tensorsmith.files import StrPath
from tensorsmith.ir.program import DeviceKernel, Kernel, Program
from tensorsmith.ir.verify import verify
from tensorsmith.lang.lowering.gpu.launches import split_launches
from tensorsmith.lang.lowering.lower import specialise
from tensorsmith.runtime.device_code import Code
from tensorsmith.runtime.module import Module
from tensorsmith.target import Target

# Hears the name of a stage, and how many of its steps are done out of how many.
Progress: TypeAlias = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """The progress report that reports nothing."""


@dataclass(frozen=True)
class Lowered:
    """A program ready for the back end, with the text of the levels above it."""

    program: Program
    weights: Weights = ()
    source: Mapping[str, Any] = field(default_factory=dict)
    levels: Mapping[str, str] = field(default_factory=dict)
    # For each kernel of a model, the operators that it computes.
    origins: Mapping[str, Sequence[str]] = field(default_factory=dict)


class CompiledModule(Module):
    """A module fresh from the compiler. It is loaded at its first call."""

    def __init__(
        self,
        path: Path,
        target: Target,
        lower: Callable[[Progress], Lowered],
        device: DeviceImage | None = None,
    ) -> None:
        super().__init__(path.open("rb"), "the compiled library")
        self._target = target
        self._lower = lower
        self._device = device

    def get_source(self, fmt: str = "c") -> str:
        """The program at one level: "graph", "expressions", "loops", "vectors" or "c"."""
        lowered = self._lower(silent)
        if fmt in lowered.levels:
            return lowered.levels[fmt]
        if fmt == "loops":
            return str(lowered.program)
        if fmt not in ("vectors", "c"):
            known = ", ".join([*lowered.levels, "loops", "vectors", "c"])
            raise ArgumentError(f"there is no level {fmt!r}", hint=f"the levels are {known}")
        program = _specialised(lowered.program, self._target, silent)
        if fmt == "vectors":
            return str(program)
        device = self._image_for(program)
        data = Data(self._image.description, (), device=device and replace(device, codes=()))
        return host_unit(program, data, with_kernels=True)

    def _image_for(self, program: Program) -> DeviceImage | None:
        self._device = self._device or _device_image(program, self._target)
        return self._device

    def _device_code(self) -> Sequence[Code]:
        """This needs no loading, so it works for the libraries of other machines too."""
        device = self._device or self._image_for(
            _specialised(self._lower(silent).program, self._target, silent)
        )
        return device.codes if device else ()

    def export_library(
        self, path: StrPath, *, params: StrPath | None = None, graph: StrPath | None = None
    ) -> None:
        """Write the library to `path`. A file already there stays whole until the new one is.

        The suffix `.a` or `.lib` makes it a static library, `.o` an object file, and `.c` source
        with its weights beside it, each with a header. Any other gives the shared library.

        With `params`, the weights go to that `.params` file instead. With `graph` too, a static
        model becomes TVM's three files, for the graph executor.
        """
        if params is not None:
            self._export_apart(path, params, graph)
        elif graph is not None:
            raise ArgumentError("a graph needs a file for its weights", hint="pass `params` too")
        elif is_embeddable(Path(path)):
            self._export_embeddable(Path(path))
        else:
            super().export_library(path)

    def _export_apart(self, path: StrPath, params: StrPath, graph: StrPath | None) -> None:
        paths = [os.path.realpath(one) for one in (path, params, graph) if one is not None]
        if len(set(paths)) < len(paths):
            raise ArgumentError("the library, the weights and the graph each need their own file")
        whole = self._lower(silent)
        split = (split_weights if graph is None else split_graph)(whole.program, whole.weights)
        bare = Lowered(split.program, source={**whole.source, "layout": split.layout})
        module = make_module(lambda _: bare, self._target, silent)
        split.write(params, graph, lambda: module.export_library(path))

    def _export_embeddable(self, path: Path) -> None:
        lowered = self._lower(silent)
        program = _specialised(lowered.program, self._target, silent)
        data = Data(self._image.description, lowered.weights, device=self._image_for(program))
        with accessing("the build folder", "write to"), scratch_folder() as folder:
            export(program, data, Toolchain(self._target, folder), path)


def make_module(
    lower: Callable[[Progress], Lowered], target: Target, progress: Progress, key: str | None = None
) -> CompiledModule:
    """Build what `lower` gives. With a `key` for all that it depends on, the cache may have it."""
    store = Cache()
    if key and (device_compiler := device_compiler_key(target)) is not None:
        key = content_key(key, repr(target), toolchain_key(), _compiler_key(), device_compiler)
    else:
        key = None
    with accessing("the build folder", "write to"), scratch_folder() as folder:
        path, device = folder / "cached.so", None
        if not (key and store.fetch(key, path)):
            lowered = lower(progress)
            with refusing_by_name(lowered.program.kernels, lowered.origins, target.gpu):
                program = _specialised(lowered.program, target, progress)
            device = _device_image(program, target)
            path = link_library(
                program,
                Data(describe(program, target, lowered.source), lowered.weights, device=device),
                Toolchain(target, folder),
                lambda done, total: progress("compiling C", done, total),
            )
            if key:
                store.store(key, path)
            store.trim()
        return CompiledModule(path, target, lower, device)


def _device_image(program: Program, target: Target) -> DeviceImage | None:
    return compile_device_code(program.device_kernels, target) if target.gpu else None


def _specialised(program: Program, target: Target, progress: Progress) -> Program:
    kernels: list[Kernel] = []
    launched: list[DeviceKernel] = []
    for kernel in program.kernels:
        if target.gpu:
            host, parts = split_launches(kernel, target.gpu)
            kernels.append(host)
            launched += parts
        else:
            kernels.append(specialise(kernel, target.processor.vector_bytes))
        progress("vectorizing", len(kernels), len(program.kernels))
    for entry in program.entries:
        verify(entry, (program.weights,))
    return replace(program, kernels=tuple(kernels), device_kernels=tuple(launched))


@cache
def _compiler_key() -> str:
    """A version number would not tell two checkouts apart, so this reads the sources."""
    root = Path(__file__).parents[1]
    files = sorted(path for pattern in ("*.py", "*.c") for path in root.rglob(pattern))
    return content_key(*(path.read_bytes() for path in files))
