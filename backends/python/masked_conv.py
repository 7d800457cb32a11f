from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend


def forward(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]
) -> Tensor:
    """A matrix product a tap, since `conv2d` would use TF32 unasked. It computes every position."""
    dtype, (_, height, width) = torch.promote_types(features.dtype, torch.float32), mask.shape
    pixels = F.pad(features.to(dtype), [padding[1]] * 2 + [padding[0]] * 2).permute(0, 2, 3, 1)
    matrices = weight.to(dtype).permute(2, 3, 1, 0)
    sums = pixels.new_zeros(1) if bias is None else bias.to(dtype)
    for row, column in product(range(weight.shape[2]), range(weight.shape[3])):
        sums = sums + pixels[:, row : row + height, column : column + width] @ matrices[row, column]
    result = torch.where(mask[..., None] > 0, sums, 0).permute(0, 3, 1, 2)
    return result.to(features.dtype).clone(memory_format=torch.contiguous_format)


backend.register("masked_conv2d", forward)
