from __future__ import annotations

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry.tensors import can_read

# The CPU computes this many elements of the result at once, so that each tap's pass stays in cache.
_CHUNK = 2**20


def forward(features: Tensor, masks: Tensor, kernel_size: int, groups: int, scale: int) -> Tensor:
    images, channels, height, width = features.shape
    dtype = torch.promote_types(features.dtype, torch.float32)
    padded = F.pad(features.to(dtype), [kernel_size // 2] * 4)
    pixels = padded.reshape(
        images, groups, channels // groups, padded.shape[2], 1, padded.shape[3], 1
    )
    weights = masks.to(dtype).reshape(
        images, groups, kernel_size**2, 1, height, scale, width, scale
    )
    # A trace takes one chunk, since a loop over chunks would specialise it to the sizes.
    in_chunks = features.is_cpu and can_read(features) and features.numel() * scale**2 > _CHUNK
    sums = (_in_chunks if in_chunks else _reassembled)(pixels, weights, kernel_size)
    return sums.reshape(images, channels, *masks.shape[2:]).to(features.dtype).contiguous()


def _in_chunks(pixels: Tensor, weights: Tensor, kernel_size: int) -> Tensor:
    channels = max(1, _CHUNK // weights[0, :, 0].numel())
    images = max(1, channels // pixels.shape[2])
    blocks = [
        torch.cat([_reassembled(x, map_weights, kernel_size) for x in maps.split(channels, 2)], 2)
        for maps, map_weights in zip(pixels.split(images), weights.split(images))
    ]
    return torch.cat(blocks)


def _reassembled(pixels: Tensor, weights: Tensor, kernel_size: int) -> Tensor:
    """Accumulates one tap at a time, so that no tensor is k * k times the result's size."""
    height, width = weights.shape[4], weights.shape[6]
    sums = pixels.new_zeros(1)
    for row, column in product(range(kernel_size), repeat=2):
        shifted = pixels[:, :, :, row : row + height, :, column : column + width]
        sums = torch.addcmul(sums, shifted, weights[:, :, row * kernel_size + column])
    return sums


backend.register("carafe", forward)
