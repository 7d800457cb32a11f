"""What DCNv3 and DCNv4 share: the checks of the sampling window, and the layers' base class."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.registry.checks import (
    FLOAT_DTYPES,
    check_axes,
    check_divides,
    check_finite,
    check_tensor,
)
from cvops.registry.tensors import Outline

# MAX_SIDE limits a padded side, a stride, a padding and a dilation. Beyond it, float32 cannot place
# a sample within a pixel.
MAX_SIDE = 2**22
MAX_KERNEL_SIDE = 2**10

WINDOW = (
    "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, SymInt groups, "
    "float offset_scale, bool remove_center"
)


def window(kernel_size: Size, stride: Size, padding: Size, dilation: Size) -> tuple[Any, ...]:
    return per_axis(kernel_size), per_axis(stride), per_axis(padding), per_axis(dilation)


def count_taps(kernel_size: Sequence[int], groups: int, remove_center: bool) -> int:
    """Returns the number of taps for one output pixel, over all groups."""
    return groups * (kernel_size[0] * kernel_size[1] - remove_center)


def check_window(
    input: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offset_scale: float,
    remove_center: bool,
) -> tuple[list[int], int]:
    """Checks the input and the options. Returns (N, Ho, Wo) and the taps per output pixel."""
    shape = check_tensor("input", input, FLOAT_DTYPES, "N, H, W, C", None, None, None, None)
    check_axes("kernel_size", kernel_size, 2, 1, MAX_KERNEL_SIDE)
    check_axes("stride", stride, 2, 1, MAX_SIDE)
    check_axes("padding", padding, 2, 0, MAX_SIDE)
    check_axes("dilation", dilation, 2, 1, MAX_SIDE)
    check_divides("groups", groups, "input's C", shape[3])
    check_finite("offset_scale", offset_scale)
    pixels = [shape[0]]
    for side, k, s, p, d in zip(shape[1:3], kernel_size, stride, padding, dilation):
        padded, kernel_extent = side + 2 * p, d * (k - 1) + 1
        if padded < kernel_extent or padded > MAX_SIDE:
            raise ValueError(
                f"a side of the padded input is {padded}; "
                f"expected from the dilated kernel's {kernel_extent} to {MAX_SIDE}"
            )
        pixels.append((padded - kernel_extent) // s + 1)
    return pixels, count_taps(kernel_size, groups, remove_center)


def output(input: Tensor, offset: Tensor) -> Tensor:
    return input.new_empty(*offset.shape[:3], input.shape[3])


def saved(needs: list[bool], _: Tensor, input: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Keeps the input's values only if the offsets or masks need a gradient."""
    return input if any(needs[1:]) else Outline(input), *rest


def multiply_adds(
    input: Tensor, offset: Tensor, kernel_size: Sequence[int], remove_center: bool
) -> int:
    """Counts five for each tap and channel: four bilinear corners and the mask."""
    images, rows, columns, _ = offset.shape
    return 5 * images * rows * columns * input.shape[3] * count_taps(kernel_size, 1, remove_center)


class Layer(nn.Module):
    """The base of both layers, which holds the window and the `center_feature_scale` gate."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        stride: int,
        pad: int,
        dilation: int,
        group: int,
        offset_scale: float,
        center_feature_scale: bool,
        remove_center: bool,
    ) -> None:
        super().__init__()
        check_divides(f"{type(self).__name__}: group", group, "channels", channels)
        self.channels, self.group, self.group_channels = channels, group, channels // group
        self.kernel_size, self.stride, self.pad, self.dilation = kernel_size, stride, pad, dilation
        self.offset_scale, self.remove_center = offset_scale, int(remove_center)
        self.center_feature_scale = center_feature_scale
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(group))

    def _taps(self) -> int:
        return count_taps(per_axis(self.kernel_size), self.group, bool(self.remove_center))

    def _window(self) -> tuple[Any, ...]:
        sides = self.kernel_size, self.stride, self.pad, self.dilation
        return *sides, self.group, self.offset_scale, self.remove_center

    def _depthwise(self, size: int) -> nn.Conv2d:
        channels = self.channels
        return nn.Conv2d(channels, channels, size, padding=(size - 1) // 2, groups=channels)

    def _blend(self, sampled: Tensor, value: Tensor, query: Tensor) -> Tensor:
        """Mixes each pixel's own value into its result, by a gate predicted from `query`."""
        if not self.center_feature_scale:
            return sampled
        weight, bias = self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
        gate = F.linear(query, weight, bias).sigmoid().unsqueeze(-1)
        by_group = self.group, self.group_channels
        sampled, value = sampled.unflatten(-1, by_group), value.unflatten(-1, by_group)
        return ((1 - gate) * sampled + gate * value).flatten(-2)

    def extra_repr(self) -> str:
        names = "channels", "kernel_size", "stride", "pad", "dilation", "group", "offset_scale"
        return describe(self, *names, "center_feature_scale", "remove_center")


def reset(predictors: Iterable[nn.Linear], projections: Iterable[nn.Linear]) -> None:
    """Zeroes the layers that predict offsets and masks, and Xavier-initialises the projections."""
    for layer in predictors:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    for layer in projections:
        nn.init.xavier_uniform_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
