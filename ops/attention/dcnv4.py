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
    """`dcnv3`, which explains the other arguments, with its offsets and masks in one tensor.

    Args:
        input: (N, H, W, C).
        offset_mask: (N, Ho, Wo, E), where E is 3 * G * T rounded up to a multiple of 8. Each group
            has its 2 * T offsets and then its T masks. The rest is not read.

    Returns:
        (N, Ho, Wo, C) in input's dtype.

    Example:
        >>> input, packed = torch.tensor([[[[2.0], [4.0]]]]), torch.tensor([0.5, 0, 1, *[0] * 5])
        >>> dcnv4(input, packed.expand(1, 1, 2, 8), 1, 1, 0).flatten()
        tensor([3., 2.])
    """
    window = _dcn.window(kernel_size, stride, padding, dilation)
    return _operator(input, offset_mask, *window, groups, offset_scale, bool(remove_center))


class DCNv4(_dcn.Layer):
    """FlashInternImage's layer, with its arguments and state-dict keys.

    Of other keywords it takes only DCNv3's `act_layer` and `norm_layer`, for parts that it lacks.

    It predicts offsets and masks at the input's size, so the window must keep it. The masks start
    at zero, and have no softmax.

    Example:
        >>> DCNv4(32, group=2)(torch.randn(1, 30, 32), shape=(5, 6)).shape
        torch.Size([1, 30, 32])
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
        """From (N, H * W, C) to the same. Without `shape`, (H, W), the map is square."""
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
