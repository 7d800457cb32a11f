from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend


def forward(input: Tensor, shift: Tensor) -> Tensor:
    (clips, frames, channels, pixels), groups = input.shape, shift.shape[1]
    blocks = input.reshape(clips, frames, groups, channels // groups * pixels)
    distance = shift.long().clamp(-(2**62), 2**62)[:, None, :, None]
    source = torch.arange(frames, device=input.device)[:, None, None] - distance
    # With the indices wrapped around, each frame is read exactly once, so the backward pass never
    # adds two gradients together.
    moved = blocks.gather(1, source.remainder(frames).expand_as(blocks))
    return (
        torch.where((source >= 0) & (source < frames), moved, 0).reshape(input.shape).contiguous()
    )


backend.register("tin_shift", forward)
