from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._rows import weighted_rows
from cvops.backends.python.core._windows import windows
from cvops.registry.tensors import reshaped, widened


def forward(features: Tensor, masks: Tensor, kernel_size: int, groups: int, scale: int) -> Tensor:
    """Each group of an image's channels is a map of its own, whose windows the masks weigh."""
    (images, channels, height, width), (rows, columns) = features.shape, masks.shape[2:]
    maps = widened(features).reshape(images * groups, channels // groups, height, width)
    table, index, keep = windows(maps, kernel_size // 2, scale=scale)
    shape = images * groups, rows, columns, 1, kernel_size**2
    weights = masks.to(table.dtype).reshape(shape[0], shape[4], rows, columns, 1)
    weights = weights.permute(0, 2, 3, 4, 1)
    sums = weighted_rows(table, index.reshape(shape), weights, keep.reshape(shape))
    sums = sums.permute(0, 3, 1, 2).to(features.dtype).clone(memory_format=torch.contiguous_format)
    return reshaped(sums, (images, channels, rows, columns))


backend.register("carafe", forward)
