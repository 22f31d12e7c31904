"""The server as one file: the sources of the modules that it imports, and a loader for them."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tensorsmith._version import __version__

_ROOT = Path(__file__).parents[2]
_MAIN = "tensorsmith.rpc.server.entry_point"

# An older Python must get as far as the test of its version.
_HEAD = f'''\
#!/usr/bin/env python3
"""The RPC server of tensorsmith {__version__}. Run it with --help."""
import sys

if sys.version_info < (3, 10):
    sys.exit("error: the server needs Python 3.10 or newer, and this is " + sys.version.split()[0])

from importlib.machinery import ModuleSpec

SOURCES = {{}}
'''
_TAIL = f"""

class Loader:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name in SOURCES else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        exec(compile(SOURCES[module.__name__], module.__name__, "exec"), vars(module))


sys.meta_path.insert(0, Loader())
from {_MAIN} import main

main()
"""


@cache
def server_source() -> bytes:
    parts = (f"\nSOURCES[{name!r}] = {_quoted(text)}\n" for name, text in sorted(sources().items()))
    return "".join([_HEAD, *parts, _TAIL]).encode("ascii")


def sources() -> dict[str, str]:
    """Packages are left empty, since what they import for users is not needed."""
    found: dict[str, str] = {}
    pending = [_MAIN]
    while pending:
        name = pending.pop()
        path = _ROOT.joinpath(*name.split("."))
        if name in found or name.partition(".")[0] != "tensorsmith":
            continue
        if path.is_dir():
            found[name] = ""
        elif (path := path.with_suffix(".py")).is_file():
            found[name] = path.read_text(encoding="utf-8")
            pending += _imports(found[name])
        pending.append(name.rpartition(".")[0])
    return found


def _imports(source: str) -> Iterator[str]:
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.ImportFrom):
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


def _quoted(text: str) -> str:
    """A literal that keeps the lines of `text`, so that its reader can see what it runs."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return "'''" + escaped.encode("ascii", "backslashreplace").decode() + "'''"
