from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry.tensors import widened


def _blend_orientations(input: Tensor, angles: Tensor, orientations: int) -> Tensor:
    """Rolls each feature's orientation channels by its box's angle. See `riroi_align_rotated`."""
    boxes, channels, height, width = input.shape
    groups = widened(input).reshape(boxes, channels // orientations, orientations, height * width)
    shift = angles.detach().to(groups.dtype)[:, None, None, None] * (orientations / (2 * math.pi))
    whole_shift = shift.floor()
    source = (
        torch.arange(orientations, device=input.device)[:, None]
        - torch.where(whole_shift.abs() < 2**30, whole_shift, 0).long()
    )
    first, second = (
        groups.gather(2, ((source + i) % orientations).expand_as(groups)) for i in range(2)
    )
    blended = first * (1 - (shift - whole_shift)) + second * (shift - whole_shift)
    return blended.reshape(input.shape).to(input.dtype).contiguous()


def _active_rotated_filter(input: Tensor, indices: Tensor) -> Tensor:
    """Inverts each permutation in `indices`, and gathers the taps by the inverse.

    A tap that does not have exactly one source reads an extra column of NaN.
    """
    (outputs, inputs, orientations, height, width), rotations = input.shape, indices.shape[3]
    taps = orientations * height * width
    tap_index = torch.arange(taps, device=input.device)
    moves_to = (
        indices.reshape(taps, rotations).transpose(0, 1)[:, None] == tap_index[:, None] + 1
    ).long()
    sources = torch.where(moves_to.sum(2) == 1, (moves_to * tap_index).sum(2), taps)
    filters = widened(input).reshape(outputs * inputs, taps)
    filters = torch.cat([filters, filters.new_full((outputs * inputs, 1), torch.nan)], 1)
    rotated = filters.index_select(1, sources.flatten())
    rotated = rotated.view(outputs, inputs, rotations, orientations, height, width).transpose(1, 2)
    return (
        rotated.reshape(outputs * rotations, inputs * orientations, height, width)
        .to(input.dtype)
        .contiguous()
    )


backend.register("blend_orientations", _blend_orientations)
backend.register("active_rotated_filter", _active_rotated_filter)
