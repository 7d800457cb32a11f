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
    """Computes `deform_conv2d` with a mask that scales each sample, and a bias (DCNv2).

    Args:
        input: (N, C, H, W), which counts as zero beyond its borders.
        offset: (N, G * K * 2, Ho, Wo), in pixels: (dy, dx) for each of the K = kh * kw taps, in
            row-major order, for each of G deformable groups. Ho and Wo are the output size of the
            ordinary convolution.
        mask: (N, G * K, Ho, Wo), which multiplies the samples. No sigmoid is applied.
        weight: (O, C / groups, kh, kw).
        bias: (O,), or None.
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        groups: the groups of a grouped convolution, as in torch.
        deform_groups: G, the number of sets of offsets. Each set moves C / G consecutive channels,
            whatever `groups` is.

    Returns:
        (N, O, Ho, Wo) in the offset's dtype, to which the input, weight and bias are cast. A
        float64 input stays float64.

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
    """mmcv's class form of `modulated_deform_conv2d`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `input` (N, C, H, W), `offset` (N, G * K * 2, Ho, Wo), `mask` (N, G * K, Ho, Wo),
            `weight` (O, C / groups, kh, kw) and optionally `bias` (O,).
        - Output: (N, O, Ho, Wo).

    State dict:
        None.

    Example:
        >>> import torch
        >>> ones, halves = torch.ones(1, 1, 3, 3), torch.full((1, 9, 1, 1), 0.5)
        >>> ModulatedDeformConv2dFunction.apply(ones, torch.zeros(1, 18, 1, 1), halves, ones)
        tensor([[[[4.5000]]]])
    """

    apply = staticmethod(modulated_deform_conv2d)


class ModulatedDeformConv2d(DeformConvLayer):
    """A modulated deformable convolution (DCNv2) whose offsets and mask the caller supplies.

    Each tap samples the input bilinearly at its usual place plus an offset, and the mask scales
    that sample. `modulated_deform_conv2d` gives the details, and `ModulatedDeformConv2dPack`
    predicts the offsets and the mask itself.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (height, width). The kernel has K taps in all.
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        groups: the groups of a grouped convolution, as in torch.
        deform_groups: G, the number of sets of offsets. Each set moves C / G consecutive channels.
            `deformable_groups` is its deprecated name.
        bias: whether to add a learned bias, which starts at zero.

    Shape:
        - Input: `x` (N, C, H, W), `offset` (N, G * K * 2, Ho, Wo) as (dy, dx) in pixels, and `mask`
            (N, G * K, Ho, Wo).
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        `weight` (O, C / groups, kh, kw), and `bias` (O,) if the layer has one.

    Example:
        >>> import torch
        >>> layer, x = ModulatedDeformConv2d(4, 8, 3, padding=1), torch.randn(1, 4, 5, 6)
        >>> offset, mask = torch.zeros(1, 18, 5, 6), torch.full((1, 9, 5, 6), 0.5)
        >>> ordinary = torch.nn.functional.conv2d(x, layer.weight, padding=1)
        >>> torch.allclose(layer(x, offset, mask), ordinary / 2, atol=1e-4)
        True
    """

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
    """A deformable convolution that predicts its offsets and mask. mmcv's configs call it "DCNv2".

    Both come from `conv_offset`, an ordinary convolution with the same kernel size, stride, padding
    and dilation. The first two thirds of its channels are the offsets, and the sigmoid of the rest
    is the mask. It starts at zero, so a new layer has no offsets and a mask of 0.5.
    `convert_old_dcn_keys` describes the keys of checkpoints from before mmcv 1.0.

    Args:
        *args: the arguments of `ModulatedDeformConv2d`, starting with `in_channels`, `out_channels`
            and `kernel_size`.
        **kwargs: the same arguments, by name.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        - `weight` (O, C / groups, kh, kw), and `bias` (O,) if the layer has one.
        - `conv_offset.weight` (G * K * 3, C, kh, kw) and `conv_offset.bias`, for G deformable
            groups and K = kh * kw taps.

    Example:
        >>> import torch
        >>> layer = ModulatedDeformConv2dPack(4, 8, 3, padding=1)
        >>> layer(torch.randn(1, 4, 5, 6)).shape
        torch.Size([1, 8, 5, 6])
        >>> list(layer.state_dict())
        ['weight', 'bias', 'conv_offset.weight', 'conv_offset.bias']
    """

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
