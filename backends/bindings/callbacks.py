"""What python.cpp calls when a plan asks its host for an output, a product or a setting."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, contiguous_format, from_dlpack

from cvops.backends.common.core import memory

# torch.bmm has `out_dtype` from torch 2.8.
_BMM_HAS_OUT_DTYPE = "dtype_out" in torch.ops.aten.bmm.overloads()

is_deterministic = torch.are_deterministic_algorithms_enabled


def new_output(
    like: Tensor, shape: tuple[int, ...], dtype: torch.dtype, is_channels_last: bool
) -> Tensor:
    if not is_channels_last:
        return memory.new_output(like, shape, contiguous_format, dtype)
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return memory.new_output(like, shape, layout, dtype)


def multiply(left: Any, right: Any, product: Any) -> None:
    """Takes DLPack's capsules. A private op may ask for a float32 product of 16-bit factors."""
    left, right, product = from_dlpack(left), from_dlpack(right), from_dlpack(product)
    if product.dtype is left.dtype:
        torch.bmm(left, right, out=product)
    elif _can_widen(left):
        torch.bmm(left, right, out_dtype=product.dtype, out=product)
    else:
        product.copy_(torch.bmm(left, right))


def _can_widen(factor: Tensor) -> bool:
    """Whether torch returns the product of 16-bit factors without first rounding it to 16 bits."""
    if not _BMM_HAS_OUT_DTYPE:
        return False
    if factor.dtype is torch.float16:
        return not getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
    return torch.cuda.get_device_capability(factor.device)[0] >= 8


def allows_tf32() -> bool:
    """Whether torch's setting for matrix products lets a CUDA kernel round float32 to TF32."""
    # From torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    settings = torch.backends.cuda.matmul
    precision = getattr(settings, "fp32_precision", None)
    return settings.allow_tf32 if precision is None else precision == "tf32"
