"""Compiled functions as PyTorch operators, and the back end "tensorsmith" of `torch.compile`."""

from importlib.util import find_spec

from tensorsmith.errors import MissingPackageError

if find_spec("torch") is None:
    raise MissingPackageError("the PyTorch operator", "torch", extra="torch")

from tensorsmith.integrations.torch.fallback import FallbackWarning
from tensorsmith.integrations.torch.operators import Module, operator

__all__ = ["FallbackWarning", "Module", "operator"]
