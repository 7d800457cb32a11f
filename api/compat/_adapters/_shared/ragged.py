"""What the adapters for clouds of unequal size share."""

from __future__ import annotations

import torch
from torch import Tensor


def padded_with_first_row(
    found: Tensor, points: Tensor, offsets: Tensor, result_offsets: Tensor
) -> Tensor:
    """Fills the slots of `found` (M, ...) that hold -1 with the first row of their cloud.

    An empty cloud at the end of the batch has no such row, so it gets the last one that exists.
    """
    results = torch.arange(len(found), dtype=result_offsets.dtype, device=found.device)
    # The search gives a cloud that exists even for bad offsets, which a GPU does not check.
    clouds = torch.searchsorted(result_offsets[1:-1], results, right=True)
    firsts = offsets[clouds].clamp_(0, max(len(points) - 1, 0)).to(found.dtype)
    return torch.where(found < 0, firsts.view(-1, *[1] * (found.dim() - 1)), found)
