"""TVM's spellings of tensorsmith's interface, for the scripts that TVM itself no longer runs."""

from __future__ import annotations

import sys

from tensorsmith.common.errors import Error
from tensorsmith.compat.tvm_names import Finder

__all__ = ["install"]


class _AlreadyImportedError(Error, ImportError):
    """The real TVM is in this process."""


def install() -> None:
    """Make `import tvm` give this layer, in this process. A second call changes nothing."""
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    if "tvm" in sys.modules:
        raise _AlreadyImportedError(
            "the real tvm is already imported",
            hint="call tensorsmith.compat.install() before anything imports it",
        )
    sys.meta_path.insert(0, Finder())
