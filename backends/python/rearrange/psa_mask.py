from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend


def _window_indices(side: int, window: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns two (side, side) tables for one axis, indexed by (other position, window's centre).

    The first holds the other position's index in the window, and the second whether it lies in the
    window at all.
    """
    positions = torch.arange(side, device=device)
    index = positions[:, None] - positions + (window - 1) // 2
    return index.clamp(0, window - 1), (index >= 0) & (index < window)


def forward(input: Tensor, psa_type: int, mask_size: Sequence[int]) -> Tensor:
    images, _, height, width = input.shape
    positions = height * width
    row, has_row = (
        x[:, None, :, None] for x in _window_indices(height, mask_size[0], input.device)
    )
    column, has_column = (
        x[None, :, None, :] for x in _window_indices(width, mask_size[1], input.device)
    )
    channel = (row * mask_size[1] + column).reshape(1, positions, height, width)
    matrix = input.gather(1, channel.expand(images, -1, -1, -1))
    matrix = torch.where((has_row & has_column).reshape(positions, height, width), matrix, 0)
    if psa_type:
        matrix = matrix.reshape(images, positions, positions).transpose(1, 2)
    return matrix.contiguous().view(images, positions, height, width)


backend.register("psa_mask", forward)
