"""Tells PyTorch of writes to its tensors, which it would otherwise differentiate wrongly."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from tensorsmith.common.errors import ExecutionError


def is_torch(item: Any) -> bool:
    """Whoever holds a tensor of PyTorch's has imported it."""
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def note_write(tensor: Any) -> None:
    """Make `backward` fail if it needs what `tensor` held, or passes through what replaces it."""
    torch = sys.modules["torch"]
    torch._C._increment_version((tensor,))
    if tensor.requires_grad and torch.is_grad_enabled():
        whole = tensor if tensor._base is None else tensor._base
        if not whole.is_leaf:
            whole.register_hook(_refuse)


def _refuse(_slope: Any) -> NoReturn:
    raise ExecutionError(
        "a tensor was modified by an inplace operation that has no gradient: a compiled function",
        hint="make the function an operator, with `tensorsmith.integrations.torch.operator`",
    )
