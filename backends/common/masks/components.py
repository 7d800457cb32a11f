"""The launcher of the kernel that labels connected components."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import launch, register


def _refuse(masks: Tensor, connectivity: int) -> str | None:
    """The kernels give each pair of pixels in a row a number in int32."""
    pairs = prod(masks.shape[:-1]) * ((masks.shape[-1] + 1) // 2)
    return "it takes fewer than 2^31 pairs of pixels" if pairs >= 2**31 else None


def _forward(masks: Tensor, connectivity: int) -> tuple[Tensor, Tensor]:
    like = masks.new_empty(0, dtype=torch.int32)
    labels, areas = new_output(like, masks.shape), new_output(like, masks.shape)
    if masks.numel():
        pixels = (masks if masks.itemsize == 1 else masks != 0).contiguous()
        operands = (x.view(-1, *masks.shape[-2:]) for x in (pixels, labels, areas))
        launch("connected_components", *operands, joins_corners=connectivity == 8)
    return labels, areas


register("connected_components", _forward, refuse=_refuse)
