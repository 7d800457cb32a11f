"""Deformable convolution (Dai et al., "Deformable Convolutional Networks", 2017)."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from cvops.ops.convolution._deform_conv import convolve
from cvops.ops.convolution._deform_conv_layer import DeformConvLayer, set_to_zero
from cvops.ops.convolution._old_keys import ReadsOldKeys, convert_old_dcn_keys
from cvops.ops.core._arguments import Size, old_keywords
from cvops.ops.core._torchvision_form import points_to_torchvision
from cvops.registry.checks import AssertedValueError

__all__ = [
    "DeformConv2d",
    "DeformConv2dFunction",
    "DeformConv2dPack",
    "DeformConv3d",
    "convert_old_dcn_keys",
    "deform_conv2d",
    "deform_conv3d",
]


def _refuse_bias(owner: str, bias: object) -> None:
    if isinstance(bias, Tensor) or bias:
        raise AssertedValueError(
            f"{owner}: bias is {'a tensor' if isinstance(bias, Tensor) else bias}; "
            "expected False. Only the modulated and 3-D forms take a bias"
        )


def _is_torchvisions(
    input: Any = None,
    offset: Any = None,
    weight: Any = None,
    stride: Any = 1,
    /,
    *_: Any,
    **keywords: Any,
) -> bool:
    """Recognises torchvision's form by a bias in the place of `stride`, or by a mask."""
    is_bias = stride is None or isinstance(stride, Tensor)
    return is_bias or isinstance(keywords.get("bias"), Tensor) or "mask" in keywords


@points_to_torchvision(_is_torchvisions)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """Computes a convolution in which each tap samples the input bilinearly at its own offset.

    The arguments are mmcv's. For torchvision's, call `cvops.compat.torchvision.deform_conv2d`.

    Args:
        input: (N, C, H, W), which counts as zero beyond its borders.
        offset: (N, G * K * 2, Ho, Wo), in pixels: (dy, dx) for each of the K = kh * kw taps, in
            row-major order, for each of G deformable groups. Ho and Wo are the output size of the
            ordinary convolution.
        weight: (O, C / groups, kh, kw).
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        groups: the groups of a grouped convolution, as in torch.
        deform_groups: G, the number of sets of offsets. Each set moves C / G consecutive channels,
            whatever `groups` is.
        bias: must be False. `modulated_deform_conv2d` takes a bias.
        im2col_step: ignored.

    Returns:
        (N, O, Ho, Wo) in the offset's dtype, to which the input and weight are cast. A float64
        input stays float64.

    Example:
        >>> import torch
        >>> input = torch.tensor([[[[0.0, 10, 20]]]])
        >>> half_right = torch.tensor([0, 0.5]).view(1, 2, 1, 1).expand(1, 2, 1, 3)
        >>> deform_conv2d(input, half_right, torch.ones(1, 1, 1, 1))
        tensor([[[[ 5., 15., 10.]]]])
    """
    _refuse_bias("deform_conv2d", bias)
    # Without this check, a one-channel bias in torchvision's position would be rounded and used as
    # the stride.
    if isinstance(stride, Tensor) and stride.dim() and stride.is_floating_point():
        raise ValueError("deform_conv2d: stride is a tensor of floats; expected integers")
    geometry = stride, padding, dilation, groups, deform_groups
    return convolve(2, input, offset, None, weight, None, *geometry)


def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Computes a 3-D convolution in which each tap samples trilinearly at its own offset.

    Args:
        input: (N, C, D, H, W), which counts as zero beyond its borders.
        offset: (N, G * K * 3, Do, Ho, Wo), in voxels: (dz, dy, dx) for each of the K = kd * kh * kw
            taps, for each of G deformable groups.
        weight: (O, C / groups, kd, kh, kw).
        stride: the convolution's stride, as an int or (depth, height, width).
        padding: the zeros added to each side, as an int or (depth, height, width).
        dilation: the spacing of the kernel's taps, as an int or (depth, height, width).
        groups: the groups of a grouped convolution, as in torch.
        deform_groups: G, the number of sets of offsets. Each set moves C / G consecutive channels,
            whatever `groups` is.
        bias: (O,), or None.
        mask: (N, G * K, Do, Ho, Wo), which multiplies the samples, or None. No sigmoid is applied.

    Returns:
        (N, O, Do, Ho, Wo) in the offset's dtype, to which the input, weight and bias are cast. A
        float64 input stays float64.

    Example:
        >>> import torch
        >>> input, weight = torch.ones(1, 2, 3, 3, 3), torch.ones(1, 2, 3, 3, 3)
        >>> deform_conv3d(input, torch.zeros(1, 81, 1, 1, 1), weight)
        tensor([[[[[54.]]]]])
    """
    geometry = stride, padding, dilation, groups, deform_groups
    return convolve(3, input, offset, mask, weight, bias, *geometry)


class DeformConv2dFunction:
    """mmcv's class form of `deform_conv2d`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `input` (N, C, H, W), `offset` (N, G * K * 2, Ho, Wo) and `weight`
            (O, C / groups, kh, kw).
        - Output: (N, O, Ho, Wo).

    State dict:
        None.

    Example:
        >>> import torch
        >>> ones = torch.ones(1, 1, 3, 3)
        >>> DeformConv2dFunction.apply(ones, torch.zeros(1, 18, 1, 1), ones)
        tensor([[[[9.]]]])
    """

    apply = staticmethod(deform_conv2d)


class DeformConv2d(DeformConvLayer):
    """A deformable convolution (DCNv1) whose offsets the caller supplies.

    Each tap of the kernel samples the input bilinearly at its usual place plus an offset.
    `deform_conv2d` gives the details, and `DeformConv2dPack` predicts the offsets itself.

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
        bias: must be False. `ModulatedDeformConv2d` has a bias.
        im2col_step: ignored.

    Shape:
        - Input: `x` (N, C, H, W), and `offset` (N, G * K * 2, Ho, Wo) as (dy, dx) in pixels.
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        `weight` (O, C / groups, kh, kw).

    Example:
        >>> import torch
        >>> layer, x = DeformConv2d(4, 8, 3, padding=1), torch.randn(1, 4, 5, 6)
        >>> ordinary = torch.nn.functional.conv2d(x, layer.weight, padding=1)
        >>> torch.allclose(layer(x, torch.zeros(1, 18, 5, 6)), ordinary, atol=1e-4)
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
        bias: bool = False,
        im2col_step: int = 32,
    ) -> None:
        _refuse_bias(type(self).__name__, bias)
        geometry = kernel_size, stride, padding, dilation, groups, deform_groups
        super().__init__(in_channels, out_channels, *geometry, bias=False)
        self.im2col_step = im2col_step
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return self._convolve(x, offset)


class DeformConv2dPack(DeformConv2d, ReadsOldKeys):
    """A deformable convolution that predicts its own offsets. mmcv's configs call it "DCN".

    The offsets come from `conv_offset`, an ordinary convolution with the same kernel size, stride,
    padding and dilation. It starts at zero, so a new layer computes an ordinary convolution.
    `convert_old_dcn_keys` describes the keys of checkpoints from before mmcv 1.0.

    Args:
        *args: the arguments of `DeformConv2d`, starting with `in_channels`, `out_channels` and
            `kernel_size`.
        **kwargs: the same arguments, by name.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        - `weight` (O, C / groups, kh, kw).
        - `conv_offset.weight` (G * K * 2, C, kh, kw) and `conv_offset.bias`, for G deformable
            groups and K = kh * kw taps.

    Example:
        >>> import torch
        >>> layer = DeformConv2dPack(4, 8, 3, stride=2, padding=1)
        >>> layer(torch.randn(1, 4, 10, 12)).shape
        torch.Size([1, 8, 5, 6])
        >>> list(layer.state_dict())
        ['weight', 'conv_offset.weight', 'conv_offset.bias']
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._offset_layer(2)

    def init_offset(self) -> None:
        set_to_zero(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve(x, self.conv_offset(x))


class DeformConv3d(DeformConvLayer):
    """A 3-D deformable convolution whose offsets, and optional mask, the caller supplies.

    Each tap of the kernel samples the input trilinearly at its usual place plus an offset.
    `deform_conv3d` gives the details.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (depth, height, width). The kernel has K taps in all.
        stride: the convolution's stride, as an int or (depth, height, width).
        padding: the zeros added to each side, as an int or (depth, height, width).
        dilation: the spacing of the kernel's taps, as an int or (depth, height, width).
        groups: the groups of a grouped convolution, as in torch.
        deform_groups: G, the number of sets of offsets. Each set moves C / G consecutive channels,
            whatever `groups` is.
        bias: whether to add a learned bias, which starts at zero.

    Shape:
        - Input: `x` (N, C, D, H, W), `offset` (N, G * K * 3, Do, Ho, Wo) as (dz, dy, dx) in voxels,
            and optionally `mask` (N, G * K, Do, Ho, Wo).
        - Output: (N, O, Do, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        `weight` (O, C / groups, kd, kh, kw), and `bias` (O,) if the layer has one.

    Example:
        >>> import torch
        >>> layer, x = DeformConv3d(2, 4, 3), torch.randn(1, 2, 4, 4, 4)
        >>> ordinary = torch.nn.functional.conv3d(x, layer.weight)
        >>> torch.allclose(layer(x, torch.zeros(1, 81, 2, 2, 2)), ordinary, atol=1e-4)
        True
    """

    rank = 3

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
        bias: bool = False,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups, deform_groups
        super().__init__(in_channels, out_channels, *geometry, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._convolve(x, offset, mask)
