from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._layout import like


def spread(input: Tensor, up: Sequence[int], padding: Sequence[int]) -> Tensor:
    """Upsamples by inserting zeros after each pixel, and then pads or crops."""
    cells = F.pad(input[:, :, :, None, :, None], (0, up[0] - 1))
    # Rows are concatenated, because older torch cannot pad a tensor that has an empty axis.
    if up[1] > 1:
        cells = torch.cat([cells, *[torch.zeros_like(cells)] * (up[1] - 1)], 3)
    # Both axes are reshaped at once. With a single computed size, onnxruntime would replace it by
    # -1, which is ambiguous for an empty batch.
    images, channels, height, up_y, width, up_x = cells.shape
    padded = F.pad(
        cells.reshape(images, channels, height * up_y, width * up_x),
        [max(margin, 0) for margin in padding],
    )
    left, right, top, bottom = (max(-margin, 0) for margin in padding)
    return padded[:, :, top : padded.shape[2] - bottom, left : padded.shape[3] - right]


def summing_dtype(input: Tensor, filter_is_trained: bool) -> torch.dtype:
    """Chooses the dtype of the sums.

    A trained tap's gradient sums over every pixel, so it takes float64 on the CPU, where that is
    cheap.
    """
    if filter_is_trained and input.is_cpu:
        return torch.float64
    return torch.promote_types(input.dtype, torch.float32)


def filtered(
    correlate: Callable[..., Tensor],
    maps: Tensor,
    filter: Tensor,
    down: Sequence[int],
    flip_filter: bool,
    gain: float,
) -> Tensor:
    """Filters and downsamples with `correlate(maps, 2-D taps, row stride, column stride)`.

    A 1-D filter is separable, and takes one call for each axis.
    """
    taps = filter if flip_filter else filter.flip(list(range(filter.dim())))
    if taps.dim() == 2:
        return correlate(maps, taps * gain, down[1], down[0])
    return correlate(correlate(maps, taps[None], 1, down[0]), taps[:, None] * gain, down[1], 1)


def forward(
    input: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip_filter: bool,
    gain: float,
) -> Tensor:
    dtype = summing_dtype(input, filter.requires_grad)
    # An extra channel makes this a depthwise convolution even for C = 1, and CUDA never runs those
    # in TF32.
    maps = F.pad(spread(input.to(dtype), up, padding), (0, 0, 0, 0, 0, 1))
    maps = filtered(_correlate, maps, filter.to(dtype), down, flip_filter, gain)
    return like(input, maps[:, :-1].clone(memory_format=torch.contiguous_format))


def _correlate(maps: Tensor, taps: Tensor, *stride: int) -> Tensor:
    channels = maps.shape[1]
    weight = taps.repeat(channels, 1, 1, 1)
    return F.conv2d(maps.contiguous(), weight, stride=stride, groups=channels)


backend.register("upfirdn2d", forward)
