"""The operators. Each takes a graph's values, `te` tensors or NumPy arrays, and gives the same."""

from tensorsmith.compiler.ops import *  # noqa: F403
from tensorsmith.compiler.ops import __all__ as __all__
