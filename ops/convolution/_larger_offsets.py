"""Offsets and masks that are larger than the result, as the original kernels read them.

Those check no shape, and take what they need from the start of each image's memory, which is no
crop. DyHead, GLIP and every dilated Pack of the DCNv2 extension were trained so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from cvops.ops.convolution._deform_conv import output_sides

Sizes = Sequence[int]


def as_read(
    planes: Any, input: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Any:
    """The part that is read. Planes that are too small are left for the operator to refuse."""
    if not isinstance(planes, Tensor) or not planes.dim() == input.dim() == weight.dim():
        return planes
    if min(stride) < 1:
        return planes
    sides = output_sides(input, weight, stride, padding, dilation)
    images, channels, *given = planes.shape
    if given == sides or any(side < 1 for side in sides) or math.prod(given) < math.prod(sides):
        return planes
    return planes.flatten(1)[:, : channels * math.prod(sides)].reshape(images, channels, *sides)


def gradient_of_whole(gradient: Tensor, planes: Tensor) -> Tensor:
    """From the gradient of `as_read(planes, ...)`. What was not read gets zeros."""
    if gradient.shape == planes.shape:
        return gradient
    unread = math.prod(planes.shape[1:]) - math.prod(gradient.shape[1:])
    return F.pad(gradient.flatten(1), (0, unread)).view(planes.shape)
