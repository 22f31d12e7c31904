"""What `torch.compile` leaves to PyTorch, and the report of it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from tensorsmith.common.errors import Error


class FallbackWarning(UserWarning):
    """Part of a model could not be compiled, and runs in PyTorch."""


def reason(error: Exception) -> str:
    """Even a bug of ours need not stop a model that PyTorch can run."""
    return error.cause if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def report(what: str) -> None:
    warnings.warn(f"tensorsmith leaves to PyTorch {what}", FallbackWarning, stacklevel=2)


def uncompiled(module: GraphModule) -> Callable[..., Any]:
    """Dynamo's graph, to be run as it is.

    Its operator for checkpoints is meant for a compiler: run alone, it would draw other random
    numbers in the backward pass.
    """
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                    node.target = _checkpoint
            part.recompile()
    return module.forward


def _checkpoint(*arguments: Any, **options: Any) -> Any:
    options["use_reentrant"] = False
    return checkpoint(*arguments, **options)
