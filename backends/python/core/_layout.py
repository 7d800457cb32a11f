from __future__ import annotations

import torch
from torch import Tensor

from cvops.registry.tensors import memory_format_of


def like(input: Tensor, result: Tensor) -> Tensor:
    """The result in the input's dtype, and channels-last if that is."""
    result = result.to(input.dtype)
    if memory_format_of(input) == torch.contiguous_format:
        return result.contiguous()
    # vmap cannot make a tensor channels-last by name.
    return result.movedim(1, -1).contiguous().movedim(-1, 1)
