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
    """Computes `cvops.deform_conv2d` with a bias, in the DCNv2 extension's argument order.

    Args:
        input: (N, C, H, W), which counts as zero beyond its borders.
        offset: (N, G * K * 2, Ho, Wo), in pixels: (dy, dx) for each of the K = kh * kw taps, in
            row-major order, for each of G deformable groups. Ho and Wo are the output size of the
            ordinary convolution.
        weight: (O, C / groups, kh, kw).
        bias: (O,), or None.
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        groups: the groups of a grouped convolution, as in torch.
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels, whatever `groups` is.
        im2col_step: ignored.

    Returns:
        (N, O, Ho, Wo) in the offset's dtype, to which the input, weight and bias are cast. A
        float64 input stays float64.

    Example:
        >>> import torch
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
    """Computes `cvops.modulated_deform_conv2d`, with the DCNv2 extension's arguments.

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
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels, whatever `groups` is.
        im2col_step: ignored.

    Returns:
        (N, O, Ho, Wo) in the offset's dtype, to which the input, weight and bias are cast. A
        float64 input stays float64.

    Example:
        >>> import torch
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
    """Computes `cvops.deform_conv3d` without a mask, in the DCNv2 extension's argument order.

    Args:
        input: (N, C, D, H, W).
        offset: (N, G * K * 3, Do, Ho, Wo), in voxels: (dz, dy, dx) for each of the K taps, for each
            of G deformable groups.
        weight: (O, C / groups, kd, kh, kw).
        bias: (O,), or None.
        stride: the convolution's stride, as an int or (depth, height, width).
        padding: the zeros added to each side, as an int or (depth, height, width).
        dilation: the spacing of the kernel's taps, as an int or (depth, height, width).
        groups: the groups of a grouped convolution, as in torch.
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels, whatever `groups` is.
        im2col_step: ignored.

    Returns:
        (N, O, Do, Ho, Wo) in the offset's dtype, to which the input, weight and bias are cast. A
        float64 input stays float64.

    Example:
        >>> import torch
        >>> input, offset = torch.ones(1, 1, 2, 2, 2), torch.zeros(1, 24, 1, 1, 1)
        >>> _DeformConv3d(input, offset, input, None, 1, 0, 1, 1, 1, 64)
        tensor([[[[[8.]]]]])
    """
    geometry = stride, padding, dilation, groups, deformable_groups
    return convolve(3, input, offset, None, weight, bias, *geometry)


class _Layer(DeformConvLayer):
    """The base of the extension's layers, which always have a bias. `bias=False` freezes it."""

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
    """The DCNv2 extension's deformable convolution, whose offsets the caller supplies.

    It computes what `cvops.DeformConv2d` does, plus a bias.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (height, width). The kernel has K taps in all.
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        groups: the groups of a grouped convolution, as in torch.
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels, whatever `groups` is.
        im2col_step: ignored.
        bias: whether the bias is trained. If not, it is frozen at zero, but a checkpoint's bias is
            still loaded and added.

    Shape:
        - Input: `input` (N, C, H, W), and `offset` (N, G * K * 2, Ho, Wo) as (dy, dx) in pixels.
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        `weight` (O, C / groups, kh, kw) and `bias` (O,).

    Example:
        >>> import torch
        >>> layer, x = DeformConv2d(4, 8, 3, 1, 1), torch.randn(1, 4, 5, 6)
        >>> ordinary = torch.nn.functional.conv2d(x, layer.weight, layer.bias, padding=1)
        >>> torch.allclose(layer(x, torch.zeros(1, 18, 5, 6)), ordinary, atol=1e-4)
        True
    """

    def forward(self, input: Tensor, offset: Tensor) -> Tensor:
        return self._convolve(input, offset)


class ModulatedDeformConv2d(_Layer):
    """The DCNv2 extension's modulated convolution, whose offsets and mask the caller supplies.

    It computes `cvops.modulated_deform_conv2d`.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (height, width). The kernel has K taps in all.
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        groups: the groups of a grouped convolution, as in torch.
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels, whatever `groups` is.
        im2col_step: ignored.
        bias: whether the bias is trained. If not, it is frozen at zero, but a checkpoint's bias is
            still loaded and added.

    Shape:
        - Input: `input` (N, C, H, W), `offset` (N, G * K * 2, Ho, Wo) as (dy, dx) in pixels, and
            `mask` (N, G * K, Ho, Wo).
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        `weight` (O, C / groups, kh, kw) and `bias` (O,).

    Example:
        >>> import torch
        >>> layer, x = ModulatedDeformConv2d(4, 8, 3, 1, 1), torch.randn(1, 4, 5, 6)
        >>> offset, mask = torch.zeros(1, 18, 5, 6), torch.ones(1, 9, 5, 6)
        >>> ordinary = torch.nn.functional.conv2d(x, layer.weight, layer.bias, padding=1)
        >>> torch.allclose(layer(x, offset, mask), ordinary, atol=1e-4)
        True
    """

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(input, offset, mask)


class DeformConv3d(_Layer):
    """The DCNv2 extension's 3-D deformable convolution, whose offsets the caller supplies.

    It computes `cvops.deform_conv3d` without a mask.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (depth, height, width). The kernel has K taps in all.
        stride: the convolution's stride, as an int or (depth, height, width).
        padding: the zeros added to each side, as an int or (depth, height, width).
        dilation: the spacing of the kernel's taps, as an int or (depth, height, width).
        groups: the groups of a grouped convolution, as in torch.
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels, whatever `groups` is.
        im2col_step: ignored.
        bias: whether the bias is trained. If not, it is frozen at zero, but a checkpoint's bias is
            still loaded and added.

    Shape:
        - Input: `input` (N, C, D, H, W), and `offset` (N, G * K * 3, Do, Ho, Wo) as (dz, dy, dx) in
            voxels.
        - Output: (N, O, Do, Ho, Wo).

    State dict:
        `weight` (O, C / groups, kd, kh, kw) and `bias` (O,).

    Example:
        >>> import torch
        >>> layer, x = DeformConv3d(2, 4, 3, 1, 0), torch.randn(1, 2, 4, 4, 4)
        >>> ordinary = torch.nn.functional.conv3d(x, layer.weight, layer.bias)
        >>> torch.allclose(layer(x, torch.zeros(1, 81, 2, 2, 2)), ordinary, atol=1e-4)
        True
    """

    rank = 3

    def forward(self, input: Tensor, offset: Tensor) -> Tensor:
        return self._convolve(input, offset)


class DeformConv2dPack(DeformConv2d):
    """The DCNv2 extension's deformable convolution that predicts its own offsets.

    The offsets come from `conv_offset`, an ordinary convolution that starts at zero. As in the
    extension, that convolution is never dilated. With a dilation it therefore makes more offsets
    than there are output pixels, and those at the start of each image's memory are used.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (height, width). The kernel has K taps in all.
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        groups: the groups of a grouped convolution, as in torch.
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels, whatever `groups` is.
        im2col_step: ignored.
        bias: whether the bias is trained. If not, it is frozen at zero, but a checkpoint's bias is
            still loaded and added.
        lr_mult: stored as `conv_offset.lr_mult`, for training scripts that scale that layer's
            learning rate. cvops does not read it.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        `weight`, `bias`, `conv_offset.weight` (G * K * 2, C, kh, kw) and `conv_offset.bias`.

    Example:
        >>> import torch
        >>> DeformConv2dPack(4, 8, 3, stride=2, padding=1)(torch.randn(1, 4, 10, 12)).shape
        torch.Size([1, 8, 5, 6])
    """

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
    """The DCNv2 extension's modulated convolution that predicts its own offsets and mask.

    Both come from `conv_offset_mask`, an ordinary convolution that starts at zero. The mask is the
    sigmoid of the last third of its channels. As in the extension, that convolution is never
    dilated. With a dilation it therefore makes more offsets than there are output pixels, and those
    at the start of each image's memory are used.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (height, width). The kernel has K taps in all.
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        groups: the groups of a grouped convolution, as in torch.
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels, whatever `groups` is.
        im2col_step: ignored.
        bias: whether the bias is trained. If not, it is frozen at zero, but a checkpoint's bias is
            still loaded and added.
        lr_mult: stored as `conv_offset_mask.lr_mult`, for training scripts that scale that layer's
            learning rate. cvops does not read it.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        `weight`, `bias`, `conv_offset_mask.weight` (G * K * 3, C, kh, kw) and
        `conv_offset_mask.bias`.

    Example:
        >>> import torch
        >>> ModulatedDeformConv2dPack(4, 8, 3, 1, 1)(torch.randn(1, 4, 5, 6)).shape
        torch.Size([1, 8, 5, 6])
    """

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
    """The DCNv2 extension's 3-D deformable convolution that predicts its own offsets.

    The offsets come from `conv_offset`, an ordinary convolution that starts at zero. As in the
    extension, that convolution is never dilated. With a dilation it therefore makes more offsets
    than there are output pixels, and those at the start of each image's memory are used.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (depth, height, width). The kernel has K taps in all.
        stride: the convolution's stride, as an int or (depth, height, width).
        padding: the zeros added to each side, as an int or (depth, height, width).
        dilation: the spacing of the kernel's taps, as an int or (depth, height, width).
        groups: the groups of a grouped convolution, as in torch.
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels, whatever `groups` is.
        im2col_step: ignored.
        bias: whether the bias is trained. If not, it is frozen at zero, but a checkpoint's bias is
            still loaded and added.
        lr_mult: stored as `conv_offset.lr_mult`, for training scripts that scale that layer's
            learning rate. cvops does not read it.
        dim_mask: three factors that multiply each offset's (dz, dy, dx). A zero stops the taps from
            moving along that axis.
        offset_kernel_size: if given, `conv_offset` has this kernel size, stride 1 and padding
            (size - 1) // 2. By default it has the layer's kernel size, stride and padding.

    Shape:
        - Input: (N, C, D, H, W).
        - Output: (N, O, Do, Ho, Wo).

    State dict:
        `weight`, `bias`, `conv_offset.weight` and `conv_offset.bias`. The factors in `dim_mask` are
        not stored.

    Example:
        >>> import torch
        >>> layer = DeformConv3dPack(2, 4, 3, 1, 1, dim_mask=(0, 1, 1))
        >>> layer(torch.randn(1, 2, 3, 4, 5)).shape
        torch.Size([1, 4, 3, 4, 5])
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
