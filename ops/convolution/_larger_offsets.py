"""Reads offsets and masks that are larger than the result, as the original kernels do.

Those kernels check no shapes. They read as many elements as they need from the start of each
image's memory, which is not the same as cropping each channel. DyHead, GLIP and every dilated Pack
layer of the DCNv2 extension were trained that way.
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
    """Returns the part of an offset or mask that the original kernels read, in the right shape.

    A tensor that is too small is returned unchanged, so that the operator rejects it.
    """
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
    """Pads the gradient of `as_read(planes, ...)` with zeros to the shape of `planes`."""
    if gradient.shape == planes.shape:
        return gradient
    unread = math.prod(planes.shape[1:]) - math.prod(gradient.shape[1:])
    return F.pad(gradient.flatten(1), (0, unread)).view(planes.shape)
