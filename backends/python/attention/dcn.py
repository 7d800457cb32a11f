"""DCNv3 and DCNv4 in plain PyTorch, as deformable attention over a single level."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.attention._sampling import weighted_samples


def _dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offset_scale: float,
    remove_center: bool,
) -> Tensor:
    batch, height, width, channels = input.shape
    _, rows, columns, _ = offset.shape
    dtype, device = torch.promote_types(input.dtype, torch.float32), input.device
    taps = kernel_size[0] * kernel_size[1] - remove_center
    # Taps are numbered in column-major order within the window.
    tap_index = torch.arange(taps, device=device)
    if remove_center:
        tap_index = tap_index + (
            tap_index >= kernel_size[1] // 2 * kernel_size[0] + kernel_size[0] // 2
        )
    offset = offset.to(dtype).reshape(batch, rows, columns, groups, taps, 2)

    def positions(axis: int, tap: Tensor, pixel: Tensor) -> Tensor:
        centre = dilation[axis] * (kernel_size[axis] - 1) // 2
        middle = (pixel * stride[axis] + (centre - padding[axis])).to(dtype)
        from_middle = (tap * dilation[axis] - centre).to(dtype)
        position = middle + offset_scale * (from_middle + offset[..., 1 - axis])
        return position.reshape(batch, rows * columns, groups, 1, taps)

    y = positions(
        0, tap_index % kernel_size[0], torch.arange(rows, device=device)[:, None, None, None]
    )
    x = positions(
        1, tap_index // kernel_size[0], torch.arange(columns, device=device)[:, None, None]
    )
    value = input.reshape(batch, height * width, groups, channels // groups)
    zero = tap_index.new_zeros(1)
    sides, points = torch.cat([zero + width, zero + height]), torch.stack([x, y], 5)
    sides = torch.where(sides > 0, sides, -1)[None, None]
    sums = weighted_samples(value, points, mask.reshape(x.shape), sides, zero, x.new_zeros(()))
    return sums.reshape(batch, rows, columns, channels).to(input.dtype).contiguous()


def _dcnv4(
    input: Tensor,
    offset_mask: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offset_scale: float,
    remove_center: bool,
) -> Tensor:
    kernel_rows, kernel_columns = kernel_size
    taps, pixels = kernel_rows * kernel_columns - remove_center, offset_mask.shape[:3]
    by_group = offset_mask[..., : 3 * groups * taps].reshape(*pixels, groups, 3 * taps)
    offset = by_group[..., : 2 * taps].reshape(*pixels, 2 * groups * taps)
    window = kernel_size, stride, padding, dilation, groups, offset_scale, remove_center
    return _dcnv3(input, offset, by_group[..., 2 * taps :], *window)


backend.register("dcnv3", _dcnv3)
backend.register("dcnv4", _dcnv4)
