"""The focal losses in plain PyTorch.

Both are the same function of z = ln((1 - p) / p), the log-odds of being wrong, where p is the
probability given to the right answer. The native kernels use the same form.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry.tensors import widened

# This stands in for minus infinity, for which 0 * x and x - x would be NaN.
_LOWEST_LOGIT = -1e30


def _focal(z: Tensor, gamma: float) -> Tensor:
    """Computes -(1 - p)^gamma ln p, from ln(1 - p) = -softplus(-z) and ln p = -softplus(z)."""
    # `clamp` would give a NaN logit a gradient of zero, and hide it from a gradient scaler.
    z = torch.where(z < _LOWEST_LOGIT, _LOWEST_LOGIT, z)
    return (gamma * F.softplus(z, beta=-1, threshold=40)).exp() * F.softplus(z, threshold=40)


def _is_label(input: Tensor, target: Tensor) -> Tensor:
    return target[:, None] == torch.arange(input.shape[1], device=input.device)


def _row_weights(input: Tensor, target: Tensor, weight: Tensor | None, labels: int) -> Tensor:
    """Returns each row's class weight: 1 if it has no class, and NaN if its label is too large."""
    classes, dtype = input.shape[1], torch.promote_types(input.dtype, torch.float32)
    table = input.new_ones(classes, dtype=dtype) if weight is None else weight.detach().to(dtype)
    index = torch.where((target >= 0) & (target < classes), target, classes)
    return torch.where(target < labels, F.pad(table, (0, 1), value=1)[index], math.nan)


def _reduce(losses: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    if reduction == "none":
        return losses.to(dtype).contiguous()
    rows: Any = losses.shape[0] if reduction == "mean" else 1
    # Under TorchScript's tracer a size is a tensor.
    rows = rows.clamp(min=1) if isinstance(rows, Tensor) else torch.sym_max(rows, 1)
    return losses.sum().div(rows).to(dtype)


def sigmoid(
    input: Tensor, target: Tensor, gamma: float, alpha: float, weight: Tensor | None, reduction: str
) -> Tensor:
    logits, is_label = widened(input), _is_label(input, target)
    weights = _row_weights(input, target, weight, input.shape[1] + 1)[:, None]
    factors = torch.where(is_label, alpha * weights, (1 - alpha) * weights)
    signs = 1 - 2 * is_label.to(torch.int8)
    losses = factors * _focal(logits * signs, gamma)
    return _reduce(losses, reduction, input.dtype)


def softmax(
    input: Tensor, target: Tensor, gamma: float, alpha: float, weight: Tensor | None, reduction: str
) -> Tensor:
    is_counted, classes = target >= 0, input.shape[1]
    # A last column takes the labels that are out of range, and leaves no row without other classes.
    logits = F.pad(torch.where(is_counted[:, None], widened(input), 0), (0, 1), value=_LOWEST_LOGIT)
    label = torch.where(is_counted & (target < classes), target, classes).long()[:, None]
    others = logits.scatter(1, label, _LOWEST_LOGIT)
    # The logsumexp of the others is their largest less its log-softmax. The label's logit is
    # subtracted from the largest first, so that large logits lose no precision.
    largest = others.detach().argmax(1, keepdim=True)
    lead = others.gather(1, largest) - logits.gather(1, label)
    z = (lead - others.log_softmax(1).gather(1, largest))[:, 0]
    losses = alpha * _row_weights(input, target, weight, classes) * _focal(z, gamma)
    return _reduce(torch.where(is_counted, losses, 0), reduction, input.dtype)


backend.register("sigmoid_focal_loss", sigmoid)
backend.register("softmax_focal_loss", softmax)
