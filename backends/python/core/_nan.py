"""Passes NaN to gradients that `torch.where` would zero, so that a gradient scaler sees it."""

from __future__ import annotations

import torch
from torch import Tensor


def nan_where(is_bad: Tensor, rows: Tensor) -> Tensor:
    """Returns a term (...) to add to a result that was computed from `rows` (..., C).

    Where `is_bad` is false the term and its gradient are 0. Where it is true the term is NaN, and
    so is the gradient of that row.
    """
    factors = torch.where(is_bad, torch.nan, 0.0).to(rows.dtype)[..., None]
    # The axis is positive, since onnxruntime does not reduce a negative axis of an empty tensor.
    return (torch.where(is_bad[..., None], rows, 0) * factors).sum(rows.dim() - 1)
