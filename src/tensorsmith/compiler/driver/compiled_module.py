"""What `compile` and `build` return: a module that also shows how it was made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from tensorsmith.common.errors import ArgumentError, accessing
from tensorsmith.common.files import FilesRead, StrPath, job, require_writable
from tensorsmith.compiler.codegen.c_program import host_unit
from tensorsmith.compiler.codegen.cache import Cache, content_key, scratch_folder
from tensorsmith.compiler.codegen.embeddable import export, is_embeddable, side_files
from tensorsmith.compiler.codegen.gpu.device_compilers import (
    compile_device_code,
    device_compiler_key,
)
from tensorsmith.compiler.codegen.gpu.image import DeviceImage
from tensorsmith.compiler.codegen.library_data import Data
from tensorsmith.compiler.codegen.link import name_library, runtime_object
from tensorsmith.compiler.codegen.toolchain import toolchain_key
from tensorsmith.compiler.driver.crew import compiler_key, with_body
from tensorsmith.compiler.driver.kernels import ModelKernel
from tensorsmith.compiler.driver.options import silent
from tensorsmith.compiler.driver.split_weights import split_graph, split_weights
from tensorsmith.compiler.driver.stages import COMPILED, LINKED, WRITTEN, Build, specialised
from tensorsmith.compiler.ir.program import Kernel, Program
from tensorsmith.compiler.lang.tensor_text import format_tensors
from tensorsmith.runtime.cores import build_pool
from tensorsmith.runtime.device_code import Code
from tensorsmith.runtime.module import Module


class CompiledModule(Module):
    """A module fresh from the compiler. It is loaded at its first call.

    It keeps no packed weights, only its build as that began, which it runs again when it must.
    """

    def __init__(
        self, path: Path, begun: Build, device: DeviceImage | None, read: FilesRead
    ) -> None:
        super().__init__(path.open("rb"), "the compiled library")
        self._target = begun.options.target
        self._begun = begun
        self._device = device
        self._read = dict(read)

    def _again(self) -> Build:
        return replace(self._begun).run(WRITTEN)

    def get_source(self, fmt: str = "c") -> str:
        """The program at one level: "graph", "expressions", "loops", "vectors" or "c"."""
        build = self._again()
        program, kernels = build.program, build.program.kernels
        levels: dict[str, Callable[[], object]] = {
            **({"graph": lambda: build.graph} if build.graph.outputs else {}),
            "expressions": lambda: "\n\n".join(map(_expressions, kernels)),
            "loops": lambda: replace(program, kernels=tuple(map(with_body, kernels))),
            "vectors": lambda: specialised(program, self._target),
            "c": lambda: self._c(specialised(program, self._target)),
        }
        if fmt not in levels:
            hint = f"the levels are {', '.join(levels)}"
            raise ArgumentError(f"there is no level {fmt!r}", hint=hint)
        return str(levels[fmt]())

    def _c(self, program: Program) -> str:
        device = self._image_for(lambda: program)
        data = Data(self._image.description, (), device=device and replace(device, codes=()))
        return host_unit(program, data, with_kernels=True)

    def _image_for(self, program: Callable[[], Program]) -> DeviceImage | None:
        if self._target.gpu and not self._device:
            self._device = compile_device_code(program().device_kernels, self._target)
        return self._device

    def _device_code(self) -> Sequence[Code]:
        """This needs no loading, so it works for the libraries of other machines too."""
        device = self._image_for(lambda: specialised(self._again().program, self._target))
        return device.codes if device else ()

    def export_library(
        self,
        path: StrPath,
        *,
        params: StrPath | None = None,
        graph: StrPath | None = None,
        executor: bool = False,
    ) -> None:
        """Write the library to `path`. A file already there stays whole until the new one is.

        The suffix `.a` or `.lib` makes it a static library, `.o` an object file, and `.c` source
        with its weights beside it, each with a header. Any other gives the shared library.

        With `params`, the weights go to that `.params` file instead. With `graph` too, a static
        model becomes TVM's three files, for the graph executor. Any other library holds that
        only with `executor`, which C, C++ and Rust need for a graph that you write yourself.

        Nothing is written if that would replace a file that the model was read from, or if a
        header or `.weights` file is in the way that tensorsmith did not write.
        """
        if params is None and graph is not None:
            raise ArgumentError("a graph needs a file for its weights", hint="pass `params` too")
        if graph is not None:
            self._target.require_one_level("a graph")
        with job(self._read):
            require_writable(path, params, graph, side=side_files(Path(path)))
            if executor:
                holder = replace(self._begun, source={**self._begun.source, "executor": True})
                make_module(holder).export_library(path, params=params, graph=graph)
            elif params is not None:
                self._export_apart(path, params, graph)
            elif is_embeddable(Path(path)):
                self._export_embeddable(Path(path))
            else:
                super().export_library(path)

    def _write_library(self, file: BinaryIO, name: str) -> None:
        super()._write_library(file, name)
        name_library(file, self._target, name)

    def _export_apart(self, path: StrPath, params: StrPath, graph: StrPath | None) -> None:
        whole = replace(self._begun, shares_outputs=graph is None).run(WRITTEN)
        split = (split_weights if graph is None else split_graph)(whole.program, whole.weights)
        source = {**whole.source, "layout": split.layout}
        module = make_module(Build(whole.options, program=split.program, source=source))
        split.write(params, graph, lambda: module.export_library(path))

    def _export_embeddable(self, path: Path) -> None:
        if path.suffix.lower() == ".c":
            self._target.require_one_level("C source")
        build = self._again()
        with scratch_folder() as build.folder, accessing(build.folder.parent, "write to"):
            if self._target.gpu or path.suffix.lower() == ".c":
                program = specialised(build.program, self._target)
            else:
                program = build.run(COMPILED).program
            device = self._image_for(lambda: program)
            data = Data(self._image.description, build.weights, device=device)
            export(program, data, build.toolchain, path)


def _expressions(kernel: Kernel) -> str:
    if isinstance(kernel, ModelKernel):
        return f"# {kernel.name}\n{kernel.definition}"
    return format_tensors(getattr(kernel, "results", ()))


def make_module(build: Build, key: str | None = None) -> CompiledModule:
    """Finish `build`, unless the cache has it under a `key` for its model.

    The module's exports spare the files that the caller's job has read.
    """
    store, begun = Cache(), replace(build, progress=silent)
    if key and (device_compiler := device_compiler_key(build.options.target)) is not None:
        key = content_key(key, build.options.key, toolchain_key(), compiler_key(), device_compiler)
    else:
        key = None
    with (
        job() as read,
        scratch_folder() as build.folder,
        accessing(build.folder.parent, "write to"),
    ):
        if not (key and store.fetch(key, path := build.folder / "cached.so")):
            with build_pool() as meanwhile:
                meanwhile.submit(runtime_object, build.toolchain)
                path = build.run(LINKED).library
            if key:
                store.store(key, path)
            store.trim()
        return CompiledModule(path, begun, build.device, read)
