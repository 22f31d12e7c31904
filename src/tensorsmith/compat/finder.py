"""Serves the modules under `tvm` from the table in `names`."""

from __future__ import annotations

import importlib
import pkgutil
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensorsmith.compat.missing import MissingModuleError, MissingNameError
from tensorsmith.compat.names import MODULES


class _Module(ModuleType):
    """A name is resolved at its first use, so a script needs only the packages that it uses."""

    def __getattr__(self, name: str) -> Any:
        full, names = f"{self.__name__}.{name}", MODULES[self.__name__]
        if full in MODULES:
            return importlib.import_module(full)
        if name not in names:
            raise MissingNameError(full)
        return pkgutil.resolve_name(names[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *MODULES[self.__name__]]


class Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "tvm":
            return None
        # Giving up would let Python find a part of the real TVM, or word the error itself.
        if name not in MODULES:
            raise MissingModuleError(name)
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name, "TVM's spellings of tensorsmith.")

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__all__"] = [name for name in MODULES[module.__name__] if name[0] != "_"]
