from __future__ import annotations

import torch
from torch import Tensor

from cvops.registry.tensors import memory_format_of


def like(input: Tensor, result: Tensor) -> Tensor:
    """Returns `result` in the dtype of `input`, and channels-last if `input` is."""
    result = result.to(input.dtype)
    if memory_format_of(input) == torch.contiguous_format:
        return result.contiguous()
    # Under vmap, `contiguous(memory_format=torch.channels_last)` is not supported.
    return result.movedim(1, -1).contiguous().movedim(-1, 1)
