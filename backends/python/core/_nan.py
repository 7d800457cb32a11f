"""Keeping what is not finite in sight of a gradient scaler, where a selection would hide it."""

from __future__ import annotations

import torch
from torch import Tensor


def nan_where(is_bad: Tensor, rows: Tensor) -> Tensor:
    """For rows (..., C) and flags (...): 0 with no slope, or NaN with a NaN slope to its row."""
    factors = torch.where(is_bad, torch.nan, 0.0).to(rows.dtype)[..., None]
    # onnxruntime leaves a negative axis of an empty tensor unreduced.
    return (torch.where(is_bad[..., None], rows, 0) * factors).sum(rows.dim() - 1)
