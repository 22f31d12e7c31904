"""The report of what `torch.compile` left to PyTorch."""

from __future__ import annotations

import warnings

from tensorsmith.errors import Error


class FallbackWarning(UserWarning):
    """Part of a model could not be compiled, and runs in PyTorch."""


def reason(error: Exception) -> str:
    """Even a bug of ours need not stop a model that PyTorch can run."""
    return error.cause if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def report(what: str) -> None:
    warnings.warn(f"tensorsmith leaves to PyTorch {what}", FallbackWarning, stacklevel=2)
