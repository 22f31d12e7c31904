"""The report of what `torch.compile` left to PyTorch."""

from __future__ import annotations

import warnings


class FallbackWarning(UserWarning):
    """Part of a model could not be compiled, and runs in PyTorch."""


def report(what: str) -> None:
    warnings.warn(f"tensorsmith leaves to PyTorch {what}", FallbackWarning, stacklevel=2)
