"""Modulated deformable convolution as CharlesShang's DCNv2 spells it, with a single group.

Its published names are in `cvops.compat.dcnv2`.
"""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.convolution._deform_conv import convolve
from cvops.ops.convolution._deform_conv_layer import DeformConvLayer, set_to_zero
from cvops.ops.core._arguments import Size


def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    dilation: Size,
    deformable_groups: int,
) -> Tensor:
    """`cvops.modulated_deform_conv2d`, which gives the shapes.

    Example:
        >>> import torch
        >>> one, offset = torch.ones(1, 1, 1, 1), torch.zeros(1, 2, 1, 1)
        >>> dcn_v2_conv(one, offset, one / 2, one * 6, torch.ones(1), 1, 0, 1, 1)
        tensor([[[[4.]]]])
    """
    geometry = stride, padding, dilation, 1, deformable_groups
    return convolve(2, input, offset, mask, weight, bias, *geometry)


class DCNv2(DeformConvLayer):
    """`dcn_v2_conv` as a layer, whose bias starts at zero."""

    bias: nn.Parameter

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size = 1,
        deformable_groups: int = 1,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, 1, deformable_groups
        super().__init__(in_channels, out_channels, *geometry, bias=True)
        self.deformable_groups = deformable_groups
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1:].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(input, offset, mask)


class DCN(DCNv2):
    """Predicts its own offsets and mask with `conv_offset_mask`, which starts at zero.

    As in the original, that layer is not dilated. With a dilation it makes more offsets than there
    are outputs, and those at the start of each image's memory are used.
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
        deformable_groups: int = 1,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, deformable_groups
        super().__init__(in_channels, out_channels, *geometry)
        self.conv_offset_mask = self._offset_layer(3)

    def init_offset(self) -> None:
        set_to_zero(self.conv_offset_mask)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve_modulated(input, self.conv_offset_mask(input))
