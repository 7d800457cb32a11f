"""Modulated deformable convolution (Zhu et al., "Deformable ConvNets v2", 2019)."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn

from cvops.ops.convolution._deform_conv import convolve
from cvops.ops.convolution._deform_conv_layer import DeformConvLayer, set_to_zero
from cvops.ops.convolution._old_keys import ReadsOldKeys
from cvops.ops.core._arguments import Size, old_keywords

__all__ = [
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dFunction",
    "ModulatedDeformConv2dPack",
    "modulated_deform_conv2d",
]


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """`deform_conv2d` with a factor for each sample, and a bias.

    Args:
        input: (N, C, H, W), which counts as zero beyond its borders.
        offset: (N, G * K * 2, Ho, Wo) in pixels: (dy, dx) for each of the K = kh * kw taps of each
            deformable group.
        mask: (N, G * K, Ho, Wo), used as given: there is no sigmoid.
        weight: (O, C / groups, kh, kw).
        bias: (O,).
        stride, padding, dilation, groups: as in `conv2d`.
        deform_groups: G. Each takes C / G consecutive channels, whatever `groups` is.

    Returns:
        (N, O, Ho, Wo) in the offset's dtype, to which input, weight and bias are cast.

    Example:
        >>> import torch
        >>> input, weight = torch.full((1, 1, 1, 2), 10.0), torch.ones(1, 1, 1, 1)
        >>> mask = torch.tensor([[[[0.5, 2]]]])
        >>> modulated_deform_conv2d(input, torch.zeros(1, 2, 1, 2), mask, weight, torch.ones(1))
        tensor([[[[ 6., 21.]]]])
    """
    geometry = stride, padding, dilation, groups, deform_groups
    return convolve(2, input, offset, mask, weight, bias, *geometry)


class ModulatedDeformConv2dFunction:
    """`modulated_deform_conv2d` as mmcv spells it: `ModulatedDeformConv2dFunction.apply(...)`."""

    apply = staticmethod(modulated_deform_conv2d)


class ModulatedDeformConv2d(DeformConvLayer):
    """`modulated_deform_conv2d` as a layer."""

    @old_keywords(deformable_groups="deform_groups")
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups, deform_groups
        super().__init__(in_channels, out_channels, *geometry, bias)
        self.init_weights()

    def init_weights(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(x, offset, mask)


class ModulatedDeformConv2dPack(ModulatedDeformConv2d, ReadsOldKeys):
    """Predicts offsets and mask with `conv_offset`, which starts at zero. mmcv's "DCNv2"."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._offset_layer(3)

    def init_weights(self) -> None:
        super().init_weights()
        # The parent's constructor calls this method before `conv_offset` exists.
        if hasattr(self, "conv_offset"):
            set_to_zero(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve_modulated(x, self.conv_offset(x))
