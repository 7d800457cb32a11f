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
    """torchvision's form has a bias in the place of `stride`, and may have a mask."""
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
    """A convolution each of whose K = kh * kw taps samples bilinearly at its own offset.

    Args:
        input: (N, C, H, W), which counts as zero beyond its borders.
        offset: (N, G * K * 2, Ho, Wo) in pixels: (dy, dx) for each tap of each deformable group.
        weight: (O, C / groups, kh, kw).
        stride, padding, dilation: as in `conv2d`; an int or (height, width).
        groups: as in `conv2d`.
        deform_groups: G. Each takes C / G consecutive channels, whatever `groups` is.
        bias: must be False.
        im2col_step: ignored.

    Returns:
        (N, O, Ho, Wo) in the offset's dtype, to which input and weight are cast.

    Example:
        >>> import torch
        >>> input = torch.tensor([[[[0.0, 10, 20]]]])
        >>> half_right = torch.tensor([0, 0.5]).view(1, 2, 1, 1).expand(1, 2, 1, 3)
        >>> deform_conv2d(input, half_right, torch.ones(1, 1, 1, 1))
        tensor([[[[ 5., 15., 10.]]]])
    """
    _refuse_bias("deform_conv2d", bias)
    # torch would round a bias of one channel, and take it for the stride.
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
    """`deform_conv2d` for volumes: each of K = kd * kh * kw taps samples trilinearly.

    Args:
        input: (N, C, D, H, W).
        offset: (N, G * K * 3, Do, Ho, Wo): (depth, height, width) for each tap of each group.
        weight: (O, C / groups, kd, kh, kw).
        stride, padding, dilation, groups: as in `conv3d`.
        deform_groups: G.
        bias: (O,).
        mask: (N, G * K, Do, Ho, Wo), which multiplies each sample as given.

    Returns:
        (N, O, Do, Ho, Wo) in the offset's dtype, to which input, weight and bias are cast.

    Example:
        >>> import torch
        >>> input, weight = torch.ones(1, 2, 3, 3, 3), torch.ones(1, 2, 3, 3, 3)
        >>> deform_conv3d(input, torch.zeros(1, 81, 1, 1, 1), weight)
        tensor([[[[[54.]]]]])
    """
    geometry = stride, padding, dilation, groups, deform_groups
    return convolve(3, input, offset, mask, weight, bias, *geometry)


class DeformConv2dFunction:
    """`deform_conv2d` as mmcv spells it: `DeformConv2dFunction.apply(...)`."""

    apply = staticmethod(deform_conv2d)


class DeformConv2d(DeformConvLayer):
    """`deform_conv2d` as a layer. It has no bias."""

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
    """Predicts its own offsets with `conv_offset`, which starts at zero. mmcv's "DCN"."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._offset_layer(2)

    def init_offset(self) -> None:
        set_to_zero(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve(x, self.conv_offset(x))


class DeformConv3d(DeformConvLayer):
    """`deform_conv3d` as a layer."""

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
