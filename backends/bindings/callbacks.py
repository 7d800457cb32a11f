"""What python.cpp calls when a plan asks its host for an output, a product or a setting."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, contiguous_format

from cvops.backends.common.core import memory

is_deterministic = torch.are_deterministic_algorithms_enabled


def new_output(
    like: Tensor, shape: tuple[int, ...], dtype: torch.dtype, is_channels_last: bool
) -> Tensor:
    if not is_channels_last:
        return memory.new_output(like, shape, contiguous_format, dtype)
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return memory.new_output(like, shape, layout, dtype)


def multiply(left: Any, right: Any, product: Any) -> None:
    """Takes DLPack's capsules."""
    torch.bmm(torch.from_dlpack(left), torch.from_dlpack(right), out=torch.from_dlpack(product))


def allows_tf32() -> bool:
    """Whether torch's setting for matrix products lets a CUDA kernel round float32 to TF32."""
    # From torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    settings = torch.backends.cuda.matmul
    precision = getattr(settings, "fp32_precision", None)
    return settings.allow_tf32 if precision is None else precision == "tf32"
