"""The launcher of feature_taps.h, which lists the pixels that rotated_feature_align sums."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.core.native import as_dense, launch, register, working_dtype


def _forward(boxes: Tensor, scale: float, points: int) -> tuple[Tensor, Tensor]:
    boxes, (images, height, width, _) = as_dense(boxes, working_dtype(boxes)), boxes.shape
    weights = boxes.new_empty(images, height * width, 1 + 4 * points)
    indices = torch.empty_like(weights, dtype=torch.int32)
    launch("feature_taps", boxes, indices, weights, scale=scale)
    return indices, weights


register("feature_taps", _forward)
