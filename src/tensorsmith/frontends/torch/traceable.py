"""Stand-ins for the functions that `torch.export` cannot trace, or traces wrongly."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LOSS_REDUCTIONS: dict[str, Any] = {"none": torch.clone, "mean": torch.mean, "sum": torch.sum}


def _masked_select(input: Tensor, mask: Tensor) -> Any:  # noqa: A002
    """Tracing would bound the result by the size of `input` before it is broadcast."""
    return torch.ops.aten.masked_select(*torch.ops.aten.broadcast_tensors([input, mask]))


def _covariance(
    input: Tensor,  # noqa: A002
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    x = input.reshape(1, -1) if input.ndim < 2 else input
    x = x if x.is_floating_point() else x.float()
    weights = x.new_ones(x.shape[1])
    for given in (fweights, aweights):
        if given is not None:
            torch._assert_async(
                (given >= 0).all() & (given.sum() != 0), "the weights are negative or 0"
            )
            weights = weights * given.to(x.dtype)
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (centred @ (centred * weights).T / (total - lost).clamp(min=0)).squeeze()


def _correlation(input: Tensor) -> Tensor:  # noqa: A002
    covariance = _covariance(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:  # noqa: A002
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = torch.tensor([*choose(range(input.shape[0]), r)], dtype=torch.long)
    return input[places.view(-1, r)] if r else input[:0].clone()


def _gaussian_loss(
    x: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    var = var if isinstance(var, Tensor) else torch.full_like(x, var)
    torch._assert_async(~(var < 0).any(), "a variance is negative")
    var = (var.unsqueeze(-1) if var.ndim < x.ndim else var).clamp(min=eps)
    losses = (var.log() + (x - target) ** 2 / var) / 2
    return _LOSS_REDUCTIONS[reduction](losses + math.log(math.tau) / 2 if full else losses)


STAND_INS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
    **dict.fromkeys((torch.cov, Tensor.cov), _covariance),
    **dict.fromkeys((torch.corrcoef, Tensor.corrcoef), _correlation),
    torch.combinations: _combinations,
    functional.gaussian_nll_loss: _gaussian_loss,
}
