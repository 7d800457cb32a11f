"""DCNv4 (Xiong et al., "Efficient Deformable ConvNets", 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from cvops.ops.attention import _dcn
from cvops.ops.core._arguments import Size, check_keywords, split_axis
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_tensor


def _packed_length(taps: int) -> int:
    return (3 * taps + 7) // 8 * 8


def _check(
    input: Tensor,
    offset_mask: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offset_scale: float,
    remove_center: bool,
) -> None:
    pixels, taps = _dcn.check_window(
        input, kernel_size, stride, padding, dilation, groups, offset_scale, remove_center
    )
    axes = "N, Ho, Wo, 3*G*T rounded up to 8"
    check_tensor("offset_mask", offset_mask, FLOAT_DTYPES, axes, *pixels, _packed_length(taps))


_operator = Operator(
    "dcnv4",
    f"Tensor input, Tensor offset_mask, {_dcn.WINDOW}",
    differentiable=("input", "offset_mask"),
    check=_check,
    output=lambda *, input, offset_mask: _dcn.output(input, offset_mask),
    saves=_dcn.saved,
    multiply_adds=lambda *, input, offset_mask, kernel_size, remove_center: _dcn.multiply_adds(
        input, offset_mask, kernel_size, remove_center
    ),
)


def dcnv4(
    input: Tensor,
    offset_mask: Tensor,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Size = 1,
    dilation: Size = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """Computes `dcnv3` with its offsets and masks packed into one tensor, as DCNv4 has them.

    Args:
        input: (N, H, W, C), in G groups of consecutive channels.
        offset_mask: (N, Ho, Wo, E), where E is 3 * G * T rounded up to a multiple of 8, and T is
            the number of taps in a window. Each group has its T offsets (dx, dy) and then its T
            masks. The padding at the end is not read.
        kernel_size: the window's size, as an int or (height, width).
        stride: the step between windows, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the window's taps, as an int or (height, width).
        groups: G, the number of channel groups. Each has its own offsets and masks.
        offset_scale: multiplies the offsets, and also each tap's distance from the window's centre.
        remove_center: whether to leave out the tap at row kh // 2 and column kw // 2.

    Returns:
        (N, Ho, Wo, C) in the input's dtype.

    Example:
        >>> import torch
        >>> input, packed = torch.tensor([[[[2.0], [4.0]]]]), torch.tensor([0.5, 0, 1, *[0] * 5])
        >>> dcnv4(input, packed.expand(1, 1, 2, 8), 1, 1, 0).flatten()
        tensor([3., 2.])
    """
    window = _dcn.window(kernel_size, stride, padding, dilation)
    return _operator(input, offset_mask, *window, groups, offset_scale, bool(remove_center))


class DCNv4(_dcn.Layer):
    """FlashInternImage's DCNv4 layer, with its arguments and state-dict keys.

    The layer projects its input, samples it with `dcnv4`, and projects the result. One linear layer
    predicts the offsets and the masks. It does so at the input's size, so `kernel_size`, `stride`,
    `pad` and `dilation` must keep that size. Unlike DCNv3's, the masks have no softmax. They start
    at zero, as the offsets do.

    Args:
        channels: C, the channels of the input and of the result.
        kernel_size: the side of the square sampling window.
        stride: the step between windows.
        pad: the zeros added to each side of the map.
        dilation: the spacing of the window's taps.
        group: G, the number of channel groups, which must divide C.
        offset_scale: multiplies the offsets, and also each tap's distance from the window's centre.
        dw_kernel_size: the side of a depthwise convolution before the layer that predicts offsets
            and masks, or None for no such convolution.
        center_feature_scale: whether to mix each pixel's own value into its result, by a learned
            gate for each group.
        remove_center: whether to leave out the window's central tap.
        output_bias: whether the output projection has a bias.
        without_pointwise: whether to leave out both projections.
        **ignored: DCNv3's `act_layer` and `norm_layer` are accepted and have no effect, since this
            layer has no activation or norm. Any other keyword must be None.

    Shape:
        - Input: (N, H * W, C), and `shape`, which is (H, W). Without `shape` the map must be
            square.
        - Output: (N, H * W, C).

    State dict:
        - `weight` and `bias` of `offset_mask`.
        - Unless `without_pointwise`: `weight` and `bias` of `value_proj` and `output_proj`. The
            last bias is absent if `output_bias` is false.
        - With `dw_kernel_size`: `weight` and `bias` of `offset_mask_dw`.
        - With `center_feature_scale`: `center_feature_scale_proj_weight` (G, C) and
            `center_feature_scale_proj_bias` (G,).

    Example:
        >>> import torch
        >>> layer = DCNv4(32, group=2)
        >>> layer(torch.randn(1, 30, 32), shape=(5, 6)).shape
        torch.Size([1, 30, 32])
        >>> layer.offset_mask.out_features  # 3 * 2 groups * 9 taps, rounded up
        56
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **ignored: Any,
    ) -> None:
        check_keywords("DCNv4", ignored, ("act_layer", "norm_layer"))
        window = kernel_size, stride, pad, dilation, group, offset_scale
        super().__init__(channels, *window, center_feature_scale, remove_center)
        self.dw_kernel_size, self.without_pointwise = dw_kernel_size, without_pointwise
        if dw_kernel_size is not None:
            self.offset_mask_dw = self._depthwise(dw_kernel_size)
        self.offset_mask = nn.Linear(channels, _packed_length(self._taps()))
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, output_bias)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """FlashInternImage calls it by this name, after initialising every linear layer."""
        projections = [] if self.without_pointwise else [self.value_proj, self.output_proj]
        _dcn.reset([self.offset_mask], projections)

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Maps (N, H * W, C) to the same shape. `shape` is (H, W), or None for a square map."""
        query = maps = _as_maps(input, shape)
        value = maps if self.without_pointwise else self.value_proj(maps)
        if self.dw_kernel_size is not None:
            query = self.offset_mask_dw(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        sampled = dcnv4(value, self.offset_mask(query), *self._window())
        blended = self._blend(sampled, value, sampled).flatten(1, 2)
        return blended if self.without_pointwise else self.output_proj(blended)


@fx.wrap
def _as_maps(input: Tensor, shape: Sequence[int] | None) -> Tensor:
    pixels = check_tensor("DCNv4: input", input, FLOAT_DTYPES, "N, H*W, C", None, None, None)[1]
    height, width = [torch.sym_int(pixels**0.5)] * 2 if shape is None else shape
    if height * width != pixels:
        raise ValueError(
            f"DCNv4: shape is {shape}; expected the (H, W) of input's {pixels} pixels, "
            "or None for a square"
        )
    return split_axis(input, 1, (height, width))
