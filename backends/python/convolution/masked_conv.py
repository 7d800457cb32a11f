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
    """Convolves at every position, and then zeroes those that the mask leaves out."""
    dtype = torch.promote_types(features.dtype, torch.float32)
    # `conv2d` rejects these empty tensors, and on a GPU it would use TF32 by default.
    is_empty = 0 in (*features.shape[2:], *weight.shape)
    convolve = F.conv2d if features.is_cpu and not is_empty else _by_taps
    sums = convolve(features.to(dtype), weight.to(dtype), padding=list(padding))
    if bias is not None:
        sums = sums + bias.to(dtype)[:, None, None]
    result = torch.where(mask[:, None] > 0, sums, 0)
    return result.to(features.dtype).clone(memory_format=torch.contiguous_format)


def _by_taps(features: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
    """Convolves with one matrix product for each tap of the kernel."""
    pixels = F.pad(features, [padding[1]] * 2 + [padding[0]] * 2).permute(0, 2, 3, 1)
    matrices, (rows, columns) = weight.permute(2, 3, 1, 0), weight.shape[2:]
    height, width = pixels.shape[1] - rows + 1, pixels.shape[2] - columns + 1
    sums = pixels.new_zeros(1)
    for row, column in product(range(rows), range(columns)):
        sums = sums + pixels[:, row : row + height, column : column + width] @ matrices[row, column]
    return sums.permute(0, 3, 1, 2)


backend.register("masked_conv2d", forward)
