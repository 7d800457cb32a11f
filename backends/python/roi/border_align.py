from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.roi import _roi


def forward(input: Tensor, boxes: Tensor, steps: int) -> Tensor:
    """Samples along the axes (image, box, border, 1, step), and takes the maximum over steps."""
    images, channels, height, width = input.shape
    planes = _roi.Planes(input.reshape(images * 4, channels // 4, height, width))
    x1, y1, x2, y2 = (boxes.detach().to(planes.dtype)[:, :, i, None, None, None] for i in range(4))
    step_index = _roi.count_along(4, steps + 1, x1)

    def linspace(start: Tensor, end: Tensor) -> Tensor:
        return start + step_index * _roi.divide(end - start, steps)

    x = torch.cat([linspace(x1, x2), x1 + step_index * 0, linspace(x2, x1), x2 + step_index * 0], 2)
    y = torch.cat([y1 + step_index * 0, linspace(y1, y2), y2 + step_index * 0, linspace(y2, y1)], 2)
    plane = torch.arange(images * 4, device=input.device).view(images, 1, 4, 1, 1)
    samples = planes.interpolate(plane, y, x, planes.covers(y, x))
    largest = _roi.largest(samples, step_index >= 0)
    return largest.permute(0, 3, 1, 2).to(input.dtype).clone(memory_format=torch.contiguous_format)


backend.register("border_align", forward)
