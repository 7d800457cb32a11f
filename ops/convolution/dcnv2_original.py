"""Modulated deformable convolution with the arguments of CharlesShang's DCNv2.

Its public names are in `cvops.compat.dcnv2`.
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
    """Computes `cvops.modulated_deform_conv2d` with `groups=1`, as CharlesShang's DCNv2 does.

    Args:
        input: (N, C, H, W), which counts as zero beyond its borders.
        offset: (N, G * K * 2, Ho, Wo), in pixels: (dy, dx) for each of the K = kh * kw taps, in
            row-major order, for each of G deformable groups. Ho and Wo are the output size of the
            ordinary convolution.
        mask: (N, G * K, Ho, Wo), which multiplies the samples. No sigmoid is applied.
        weight: (O, C, kh, kw).
        bias: (O,), or None.
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels.

    Returns:
        (N, O, Ho, Wo) in the offset's dtype, to which the input, weight and bias are cast. A
        float64 input stays float64.

    Example:
        >>> import torch
        >>> one, offset = torch.ones(1, 1, 1, 1), torch.zeros(1, 2, 1, 1)
        >>> dcn_v2_conv(one, offset, one / 2, one * 6, torch.ones(1), 1, 0, 1, 1)
        tensor([[[[4.]]]])
    """
    geometry = stride, padding, dilation, 1, deformable_groups
    return convolve(2, input, offset, mask, weight, bias, *geometry)


class DCNv2(DeformConvLayer):
    """CharlesShang's modulated deformable convolution, whose offsets and mask the caller supplies.

    This is `dcn_v2_conv` as a layer. Its bias starts at zero.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (height, width). The kernel has K taps in all.
        stride: the convolution's stride, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the kernel's taps, as an int or (height, width).
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels.

    Shape:
        - Input: `input` (N, C, H, W), `offset` (N, G * K * 2, Ho, Wo) as (dy, dx) in pixels, and
            `mask` (N, G * K, Ho, Wo).
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        `weight` (O, C, kh, kw) and `bias` (O,).

    Example:
        >>> import torch
        >>> layer, x = DCNv2(4, 8, 3, 1, 1), torch.randn(1, 4, 5, 6)
        >>> offset, mask = torch.zeros(1, 18, 5, 6), torch.ones(1, 9, 5, 6)
        >>> ordinary = torch.nn.functional.conv2d(x, layer.weight, padding=1)
        >>> torch.allclose(layer(x, offset, mask), ordinary, atol=1e-4)
        True
    """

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
    """CharlesShang's modulated deformable convolution that predicts its own offsets and mask.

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
        deformable_groups: G, the number of sets of offsets. Each set moves C / G consecutive
            channels.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        `weight`, `bias`, `conv_offset_mask.weight` (G * K * 3, C, kh, kw) and
        `conv_offset_mask.bias`.

    Example:
        >>> import torch
        >>> DCN(4, 8, 3, stride=1, padding=1)(torch.randn(1, 4, 5, 6)).shape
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
        deformable_groups: int = 1,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, deformable_groups
        super().__init__(in_channels, out_channels, *geometry)
        self.conv_offset_mask = self._offset_layer(3)

    def init_offset(self) -> None:
        set_to_zero(self.conv_offset_mask)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve_modulated(input, self.conv_offset_mask(input))
