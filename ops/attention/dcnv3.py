"""DCNv3 (Wang et al., "InternImage", 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from cvops.ops.attention import _dcn
from cvops.ops.core._arguments import Size
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_tensor

_ACTIVATIONS = {"GELU": nn.GELU, "ReLU": nn.ReLU, "SiLU": nn.SiLU}


def _check(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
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
    check_tensor("offset", offset, FLOAT_DTYPES, "N, Ho, Wo, 2*G*T", *pixels, 2 * taps)
    check_tensor("mask", mask, FLOAT_DTYPES, "N, Ho, Wo, G*T", *pixels, taps)


_operator = Operator(
    "dcnv3",
    f"Tensor input, Tensor offset, Tensor mask, {_dcn.WINDOW}",
    differentiable=("input", "offset", "mask"),
    check=_check,
    output=lambda *, input, offset: _dcn.output(input, offset),
    saves=_dcn.saved,
    multiply_adds=lambda *, input, offset, kernel_size, remove_center: _dcn.multiply_adds(
        input, offset, kernel_size, remove_center
    ),
)


def dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Size = 1,
    dilation: Size = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """Computes DCNv3, a weighted sum of bilinear samples for each output pixel and group.

    The samples are taken at the taps of a convolution's window, each moved by its own offset. A
    window has T = kh * kw taps, or one fewer with `remove_center`.

    Args:
        input: (N, H, W, C), in G groups of consecutive channels. It counts as zero beyond its
            borders.
        offset: (N, Ho, Wo, G * T * 2), as (dx, dy) in pixels. Ho and Wo are the output size of a
            convolution with this window. The taps are in column-major order.
        mask: (N, Ho, Wo, G * T), the samples' weights. No softmax is applied.
        kernel_size: the window's size, as an int or (height, width).
        stride: the step between windows, as an int or (height, width).
        padding: the zeros added to each side, as an int or (height, width).
        dilation: the spacing of the window's taps, as an int or (height, width).
        groups: G, the number of channel groups. Each has its own offsets and masks.
        offset_scale: multiplies the offsets, and also each tap's distance from the window's centre.
        remove_center: whether to leave out the tap at row kh // 2 and column kw // 2.

    Returns:
        (N, Ho, Wo, C) in the input's dtype. Coordinates and sums are at least float32.

    Example:
        >>> import torch
        >>> input, rightwards = torch.tensor([[[[2.0], [4.0]]]]), torch.tensor([0.5, 0])
        >>> dcnv3(input, rightwards.expand(1, 1, 2, 2), torch.ones(1, 1, 2, 1), 1, 1, 0).flatten()
        tensor([3., 2.])
    """
    window = _dcn.window(kernel_size, stride, padding, dilation)
    return _operator(input, offset, mask, *window, groups, offset_scale, bool(remove_center))


class _ChannelsLast(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1)


class DCNv3(_dcn.Layer):
    """InternImage's DCNv3 layer, with its arguments and state-dict keys.

    The layer projects its input, samples it with `dcnv3`, and projects the result. A depthwise
    convolution, a norm, an activation and two linear layers predict the offsets and the masks, and
    the masks get a softmax over each group's taps. Both are predicted at the input's size, so
    `kernel_size`, `stride`, `pad` and `dilation` must keep that size. A new layer has zero offsets
    and uniform masks.

    Args:
        channels: C, the channels of the input and of the result.
        kernel_size: the side of the square sampling window.
        dw_kernel_size: the side of the depthwise convolution's kernel, by default `kernel_size`.
        stride: the step between windows.
        pad: the zeros added to each side of the map.
        dilation: the spacing of the window's taps.
        group: G, the number of channel groups, which must divide C.
        offset_scale: multiplies the offsets, and also each tap's distance from the window's centre.
        act_layer: the activation after the norm: "GELU", "ReLU" or "SiLU".
        norm_layer: the norm after the depthwise convolution: "LN" for LayerNorm, or "BN" for
            BatchNorm.
        center_feature_scale: whether to mix each pixel's own value into its result, by a learned
            gate for each group.
        remove_center: whether to leave out the window's central tap.

    Shape:
        - Input: (N, H, W, C).
        - Output: (N, H, W, C).

    State dict:
        - `weight` and `bias` of `input_proj`, `output_proj`, `offset`, `mask` and the depthwise
            convolution `dw_conv.0`.
        - With "LN": `dw_conv.1.1.weight` and `dw_conv.1.1.bias`.
        - With "BN": BatchNorm's five keys, under `dw_conv.1.0`.
        - With `center_feature_scale`: `center_feature_scale_proj_weight` (G, C) and
            `center_feature_scale_proj_bias` (G,).

    Example:
        >>> import torch
        >>> layer = DCNv3(32, group=2)
        >>> layer(torch.randn(1, 5, 6, 32)).shape
        torch.Size([1, 5, 6, 32])
        >>> layer.offset.out_features  # (dx, dy) for 9 taps in each of 2 groups
        36
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        dw_kernel_size: int | None = None,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: Literal["GELU", "ReLU", "SiLU"] = "GELU",
        norm_layer: Literal["LN", "BN"] = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
    ) -> None:
        window = kernel_size, stride, pad, dilation, group, offset_scale
        super().__init__(channels, *window, center_feature_scale, remove_center)
        if act_layer not in _ACTIVATIONS:
            raise ValueError(f"DCNv3: act_layer is {act_layer!r}; expected GELU, ReLU or SiLU")
        if norm_layer == "LN":
            norm = nn.Sequential(_ChannelsLast(), nn.LayerNorm(channels, eps=1e-6))
        elif norm_layer == "BN":
            norm = nn.Sequential(nn.BatchNorm2d(channels), _ChannelsLast())
        else:
            raise ValueError(f"DCNv3: norm_layer is {norm_layer!r}; expected LN or BN")
        self.dw_kernel_size = kernel_size if dw_kernel_size is None else dw_kernel_size
        depthwise = self._depthwise(self.dw_kernel_size)
        self.dw_conv = nn.Sequential(depthwise, norm, _ACTIVATIONS[act_layer]())
        self.offset = nn.Linear(channels, 2 * self._taps())
        self.mask = nn.Linear(channels, self._taps())
        self.input_proj = nn.Linear(channels, channels)
        self.output_proj = nn.Linear(channels, channels)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """InternImage calls it by this name, after initialising every linear layer otherwise."""
        _dcn.reset([self.offset, self.mask], [self.input_proj, self.output_proj])

    def forward(self, input: Tensor) -> Tensor:
        value, query = self.input_proj(input), self.dw_conv(input.permute(0, 3, 1, 2))
        logits = self.mask(query).unflatten(-1, (self.group, self._taps() // self.group))
        sampled = dcnv3(value, self.offset(query), logits.softmax(-1).flatten(-2), *self._window())
        return self.output_proj(self._blend(sampled, value, query))
