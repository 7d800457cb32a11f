"""Switchable atrous convolution (Qiao et al., "DetectoRS", 2021)."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cvops.ops.convolution.deform_conv import deform_conv2d

__all__ = ["SAConv2d"]

_EPSILON = 1e-5


def _mean_and_deviation(weight: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(weight, (1, 2, 3), keepdim=True)
    return mean, (variance + _EPSILON).sqrt()


class SAConv2d(nn.Conv2d):
    """DetectoRS's switchable atrous convolution, which blends two dilations at each pixel.

    One convolution uses the standardised weight. A second uses that weight plus `weight_diff`, with
    three times the dilation and padding. A learned switch blends their results, and global context
    is added before and after.

    An ordinary convolution's checkpoint loads with `strict=False`, and a new layer then computes
    what that convolution did. This layer adds its bias, which mmcv's never does.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (kh, kw). With `use_deform` it must be 3.
        stride: as in `torch.nn.Conv2d`.
        padding: the zeros added to each side. It must be `dilation * (kernel_size - 1) / 2`, so
            that both convolutions and the switch have the same size.
        dilation: the dilation of the first convolution.
        groups: as in `torch.nn.Conv2d`.
        bias: whether to add a learned bias.
        use_deform: whether both convolutions are deformable, with offsets that the layer predicts.

    Shape:
        - Input: (N, C, H, W), with H and W at least 3.
        - Output: (N, O, Ho, Wo), the output size of the ordinary convolution.

    State dict:
        - `weight` and `weight_diff` (O, C / groups, kh, kw), and `bias` (O,) if the layer has one.
        - The buffers `weight_gamma` and `weight_beta` (O, 1, 1, 1), which scale and shift the
            standardised weight.
        - `weight` and `bias` of `switch`, `pre_context` and `post_context`.
        - With `use_deform`: `weight` and `bias` of `offset_s` and `offset_l`.

    Example:
        >>> import torch
        >>> ordinary, layer = torch.nn.Conv2d(2, 4, 3, padding=1), SAConv2d(2, 4, 3, padding=1)
        >>> _ = layer.load_state_dict(ordinary.state_dict(), strict=False)
        >>> x = torch.randn(1, 2, 8, 8)
        >>> torch.allclose(layer(x), ordinary(x), atol=1e-4)
        True
    """

    weight_gamma: Tensor
    weight_beta: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        use_deform: bool = False,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self.use_deform = use_deform
        self.register_buffer("weight_gamma", torch.ones(out_channels, 1, 1, 1))
        self.register_buffer("weight_beta", torch.zeros(out_channels, 1, 1, 1))
        self.weight_diff = nn.Parameter(torch.empty_like(self.weight))
        self.switch = nn.Conv2d(in_channels, 1, 1, stride)
        self.pre_context = nn.Conv2d(in_channels, in_channels, 1)
        self.post_context = nn.Conv2d(out_channels, out_channels, 1)
        if use_deform:
            self.offset_s = nn.Conv2d(in_channels, 18, 3, stride, 1)
            self.offset_l = nn.Conv2d(in_channels, 18, 3, stride, 1)
        self.init_weights()

    def init_weights(self) -> None:
        for name, parameter in self.named_parameters():
            if name not in ("weight", "bias"):
                nn.init.constant_(parameter, float(name == "switch.bias"))

    def _convolve(
        self, x: Tensor, weight: Tensor, dilation_factor: int, offsets: Tensor | None
    ) -> Tensor:
        padding, dilation = (
            tuple(dilation_factor * int(n) for n in sizes)
            for sizes in (self.padding, self.dilation)
        )
        if offsets is None:
            return F.conv2d(x, weight, None, self.stride, padding, dilation, self.groups)
        return deform_conv2d(x, offsets, weight, self.stride, padding, dilation, self.groups, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.pre_context(x.mean((2, 3), keepdim=True))
        smooth = F.avg_pool2d(F.pad(x, (2, 2, 2, 2), "reflect"), 5, 1)
        mean, deviation = _mean_and_deviation(self.weight)
        weight = self.weight_gamma * ((self.weight - mean) / deviation) + self.weight_beta
        near = self._convolve(x, weight, 1, self.offset_s(smooth) if self.use_deform else None)
        far = self._convolve(
            x, weight + self.weight_diff, 3, self.offset_l(smooth) if self.use_deform else None
        )
        switch = self.switch(smooth)
        y = switch * near + (1 - switch) * far
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)[:, None, None]
        return y + self.post_context(y.mean((2, 3), keepdim=True))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}weight_gamma" not in state_dict:
            mean, deviation = _mean_and_deviation(
                state_dict.get(f"{prefix}weight", self.weight).detach()
            )
            state_dict.update({f"{prefix}weight_gamma": deviation, f"{prefix}weight_beta": mean})
        super()._load_from_state_dict(state_dict, prefix, *rest)
