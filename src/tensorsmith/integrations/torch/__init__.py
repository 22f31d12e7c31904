"""Compiled functions as PyTorch operators, and the back end "tensorsmith" of `torch.compile`."""

from importlib.util import find_spec

from tensorsmith.common.errors import MissingPackageError

if find_spec("torch") is None:
    raise MissingPackageError("the PyTorch operator", "torch", extra="torch")

from tensorsmith.integrations.torch.dispatcher import Module, operator
from tensorsmith.integrations.torch.fallback import FallbackWarning

__all__ = ["FallbackWarning", "Module", "operator"]
