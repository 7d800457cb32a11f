"""Deformable convolution with the DCNv2 extension's arguments and keys.

Its published names are in `cvops.compat.dcnv2`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from cvops.ops.convolution._deform_conv import convolve
from cvops.ops.convolution._deform_conv_layer import DeformConvLayer, set_to_zero
from cvops.ops.core._arguments import Size, per_axis


def _DeformConv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    dilation: Size,
    groups: int,
    deformable_groups: int,
    im2col_step: int,
) -> Tensor:
    """`cvops.deform_conv2d` with a bias (O,). `im2col_step` is ignored.

    Example:
        >>> input, weight, bias = torch.ones(1, 1, 3, 3), torch.ones(1, 1, 3, 3), torch.ones(1)
        >>> _DeformConv2d(input, torch.zeros(1, 18, 1, 1), weight, bias, 1, 0, 1, 1, 1, 64)
        tensor([[[[10.]]]])
    """
    geometry = stride, padding, dilation, groups, deformable_groups
    return convolve(2, input, offset, None, weight, bias, *geometry)


def _ModulatedDeformConv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    dilation: Size,
    groups: int,
    deformable_groups: int,
    im2col_step: int,
) -> Tensor:
    """`cvops.modulated_deform_conv2d`, which gives the shapes. `im2col_step` is ignored.

    Example:
        >>> one, offset = torch.ones(1, 1, 1, 1), torch.zeros(1, 2, 1, 1)
        >>> _ModulatedDeformConv2d(one, offset, one / 2, one * 6, None, 1, 0, 1, 1, 1, 64)
        tensor([[[[3.]]]])
    """
    geometry = stride, padding, dilation, groups, deformable_groups
    return convolve(2, input, offset, mask, weight, bias, *geometry)


def _DeformConv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    dilation: Size,
    groups: int,
    deformable_groups: int,
    im2col_step: int,
) -> Tensor:
    """`cvops.deform_conv3d` without a mask. `im2col_step` is ignored.

    Example:
        >>> input, offset = torch.ones(1, 1, 2, 2, 2), torch.zeros(1, 24, 1, 1, 1)
        >>> _DeformConv3d(input, offset, input, None, 1, 0, 1, 1, 1, 64)
        tensor([[[[[8.]]]]])
    """
    geometry = stride, padding, dilation, groups, deformable_groups
    return convolve(3, input, offset, None, weight, bias, *geometry)


class _Layer(DeformConvLayer):
    """The key `bias` always exists and is always added; `bias=False` freezes it at zero."""

    bias: nn.Parameter

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        im2col_step: int = 64,
        bias: bool = True,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups, deformable_groups
        super().__init__(in_channels, out_channels, *geometry, bias=True)
        self.deformable_groups, self.im2col_step = deformable_groups, im2col_step
        self.use_bias = bias
        self.bias.requires_grad_(bool(bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[1:].numel())
        nn.init.uniform_(self.weight, -bound, bound)
        if self.use_bias:
            nn.init.uniform_(self.bias, -bound, bound)
        else:
            nn.init.zeros_(self.bias)


def _with_lr_mult(layer: Any, lr_mult: float) -> nn.Module:
    layer.lr_mult = lr_mult
    return layer


class DeformConv2d(_Layer):
    """`_DeformConv2d` as a layer."""

    def forward(self, input: Tensor, offset: Tensor) -> Tensor:
        return self._convolve(input, offset)


class ModulatedDeformConv2d(_Layer):
    """`_ModulatedDeformConv2d` as a layer."""

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(input, offset, mask)


class DeformConv3d(_Layer):
    """`_DeformConv3d` as a layer."""

    rank = 3

    def forward(self, input: Tensor, offset: Tensor) -> Tensor:
        return self._convolve(input, offset)


class DeformConv2dPack(DeformConv2d):
    """Predicts its own offsets with `conv_offset`, which starts at zero and holds `lr_mult`."""

    _has_undilated_offsets = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        im2col_step: int = 64,
        bias: bool = True,
        lr_mult: float = 0.1,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups, deformable_groups
        super().__init__(in_channels, out_channels, *geometry, im2col_step, bias)
        self.conv_offset = _with_lr_mult(self._offset_layer(2), lr_mult)

    def init_offset(self) -> None:
        set_to_zero(self.conv_offset)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve(input, self.conv_offset(input))


class ModulatedDeformConv2dPack(ModulatedDeformConv2d):
    """Predicts its own offsets and mask with `conv_offset_mask`, which starts at zero."""

    _has_undilated_offsets = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        im2col_step: int = 64,
        bias: bool = True,
        lr_mult: float = 0.1,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups, deformable_groups
        super().__init__(in_channels, out_channels, *geometry, im2col_step, bias)
        self.conv_offset_mask = _with_lr_mult(self._offset_layer(3), lr_mult)

    def init_offset(self) -> None:
        set_to_zero(self.conv_offset_mask)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve_modulated(input, self.conv_offset_mask(input))


class DeformConv3dPack(DeformConv3d):
    """Predicts its own offsets with `conv_offset`, which starts at zero and holds `lr_mult`.

    `dim_mask` multiplies each (depth, height, width) offset, and is not stored in a state dict.
    `offset_kernel_size` gives the offset layer that kernel, stride 1 and padding (size - 1) // 2.
    """

    _has_undilated_offsets = True
    dim_mask: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        im2col_step: int = 64,
        bias: bool = True,
        lr_mult: float = 0.1,
        dim_mask: Sequence[float] = (1, 1, 1),
        offset_kernel_size: Size | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups, deformable_groups
        super().__init__(in_channels, out_channels, *geometry, im2col_step, bias)
        if len(dim_mask) != 3:
            raise ValueError(f"DeformConv3dPack: dim_mask is {dim_mask}; expected three factors")
        factors = torch.tensor([float(each) for each in dim_mask])
        self.register_buffer("dim_mask", factors, persistent=False)
        offset_geometry = {}
        if offset_kernel_size is not None:
            sides = per_axis(offset_kernel_size, 3)
            offset_geometry = {
                "kernel_size": sides,
                "padding": tuple((side - 1) // 2 for side in sides),
            }
        self.conv_offset = _with_lr_mult(self._offset_layer(3, **offset_geometry), lr_mult)

    def init_offset(self) -> None:
        set_to_zero(self.conv_offset)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        triples = self.conv_offset(input)
        taps = cast(nn.Conv3d, self.conv_offset).out_channels // 3
        factors = self.dim_mask.to(triples.dtype).repeat(taps)
        return self._convolve(input, triples * factors.view(-1, 1, 1, 1))
