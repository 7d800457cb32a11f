from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry.tensors import widened


def _blend(input: Tensor, angles: Tensor, count: int) -> Tensor:
    boxes, channels, height, width = input.shape
    groups = widened(input).reshape(boxes, channels // count, count, height * width)
    turns = angles.detach().to(groups.dtype)[:, None, None, None] * (count / (2 * math.pi))
    whole = turns.floor()
    places = (
        torch.arange(count, device=input.device)[:, None]
        - torch.where(whole.abs() < 2**30, whole, 0).long()
    )
    own, after = (groups.gather(2, ((places + i) % count).expand_as(groups)) for i in range(2))
    blended = own * (1 - (turns - whole)) + after * (turns - whole)
    return blended.reshape(input.shape).to(input.dtype).contiguous()


def _filter(input: Tensor, indices: Tensor) -> Tensor:
    (outputs, inputs, count, height, width), turns = input.shape, indices.shape[3]
    taps = count * height * width
    numbers = torch.arange(taps, device=input.device)
    arrives = (indices.reshape(taps, turns).transpose(0, 1)[:, None] == numbers[:, None] + 1).long()
    sources = torch.where(arrives.sum(2) == 1, (arrives * numbers).sum(2), taps)
    filters = widened(input).reshape(outputs * inputs, taps)
    filters = torch.cat([filters, filters.new_full((outputs * inputs, 1), torch.nan)], 1)
    turned = filters.index_select(1, sources.flatten())
    turned = turned.view(outputs, inputs, turns, count, height, width).transpose(1, 2)
    return (
        turned.reshape(outputs * turns, inputs * count, height, width).to(input.dtype).contiguous()
    )


backend.register("blend_orientations", _blend)
backend.register("active_rotated_filter", _filter)
