"""TVM's runtime modules: those that are loaded, and those fresh from a build."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tensorsmith as ts
from tensorsmith.common.errors import UnsupportedError
from tensorsmith.common.files import StrPath
from tensorsmith.compat.linking import apple_machine, create_dylib, create_shared, save_object
from tensorsmith.compat.model_runners import WholeModel
from tensorsmith.compat.targets import on_host
from tensorsmith.compat.wrappers import Wrapper, for_scripts, wrap


class Module(Wrapper):
    spelling = "tvm.runtime.Module"

    def __getitem__(self, name: str) -> Callable[..., Any]:
        # TVM's library of a model gave its executor under this name.
        if name == "default" and name not in self.native.functions:
            return partial(WholeModel, self.native)
        return for_scripts(self.native[name])

    def __call__(self, *arguments: Any) -> Any:
        return self.entry_func(*arguments)

    @property
    def entry_func(self) -> Callable[..., Any]:
        return self[self.native.entry_name]

    def get_function(self, name: str, query_imports: bool = False) -> Callable[..., Any]:
        return self[name]

    def implements_function(self, name: str, query_imports: bool = False) -> bool:
        return name in self.native.functions


wrap.register(ts.Module, Module)
load_module = for_scripts(ts.load_module)


class BuiltModule(Module):
    """`make` can build it again, since TVM's scripts choose iOS only when they export."""

    def __init__(self, make: Callable[[ts.Target], Any], target: ts.Target) -> None:
        super().__init__(make(target))
        self._make, self._target = make, target

    def _export(self, path: StrPath, target: ts.Target | None = None) -> None:
        (self._make(target) if target else self.native).export_library(path)

    def save(self, file_name: StrPath, fmt: str = "") -> None:
        kind = fmt or os.path.splitext(file_name)[1].removeprefix(".")
        if kind not in ("o", "obj"):
            hint = "save an .o file, use export_library, or read get_source()"
            raise UnsupportedError(f"a module cannot be saved as {kind!r}", hint=hint)
        save_object(self._export, self._target, file_name)

    def export_library(
        self, file_name: StrPath, fcompile: Callable[..., Any] | None = None, **options: Any
    ) -> None:
        if fcompile is create_dylib:
            machine = apple_machine(**options)
            self._export(file_name, on_host(self._target, machine) if self._target.gpu else machine)
        elif fcompile is None and os.fspath(file_name).endswith(".tar"):
            raise UnsupportedError("there are no archives for a device to link", hint="write a .so")
        elif fcompile in (None, create_shared) and not options:
            self._export(file_name)
        else:
            with TemporaryDirectory() as folder:
                self.save(saved := str(Path(folder, "lib.o")))
                (fcompile or create_shared)(file_name, [saved], **options)
