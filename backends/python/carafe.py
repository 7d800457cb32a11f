from __future__ import annotations

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend


def forward(features: Tensor, masks: Tensor, kernel_size: int, groups: int, scale: int) -> Tensor:
    """Tap by tap, so that nothing k * k times the result's size is made or kept."""
    images, channels, height, width = features.shape
    dtype, taps = torch.promote_types(features.dtype, torch.float32), range(kernel_size)
    padded = F.pad(features.to(dtype), [kernel_size // 2] * 4)
    pixels = padded.reshape(
        images, groups, channels // groups, padded.shape[2], 1, padded.shape[3], 1
    )
    weights = masks.to(dtype).reshape(
        images, groups, kernel_size**2, 1, height, scale, width, scale
    )
    sums = pixels.new_zeros(1)
    for row, column in product(taps, taps):
        shifted = pixels[:, :, :, row : row + height, :, column : column + width]
        sums = torch.addcmul(sums, shifted, weights[:, :, row * kernel_size + column])
    return sums.reshape(images, channels, *masks.shape[2:]).to(features.dtype).contiguous()


backend.register("carafe", forward)
