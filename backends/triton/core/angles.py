"""The angles of rotated boxes."""

from __future__ import annotations

import torch
from torch import Tensor


def cos_and_sin(angles: Tensor) -> Tensor:
    """Returns (N, 2) in float64, since the last bit of float32 differs between libraries."""
    angles = angles.double()
    return torch.stack([angles.cos(), angles.sin()], 1)


def float64_refusal(tensor: Tensor) -> str | None:
    """Returns why the tensor's device cannot compute in float64, or None."""
    if tensor.is_xpu and not torch.xpu.get_device_properties(tensor.device).has_fp64:
        return "it needs float64 for rotated boxes, and this GPU has none"
    return None
