"""`tvm.testing`."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from tensorsmith.common.errors import MissingPackageError


def main() -> NoReturn:
    """Run pytest on the calling file, with the program's arguments."""
    try:
        pytest = import_module("pytest")
    except ImportError:
        raise MissingPackageError("tvm.testing.main", "pytest", extra="test") from None
    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    np.testing.assert_equal(np.shape(actual), np.shape(desired), "the shapes differ")
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol)
