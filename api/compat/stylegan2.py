"""The `op` package of PyTorch ports of StyleGAN2. Import from here in place of `from op`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from cvops.ops.filters.fused_bias_leakyrelu import fused_bias_leakyrelu
from cvops.ops.filters.upfirdn2d import upfirdn2d_v1 as upfirdn2d

__all__ = ["FusedLeakyReLU", "fused_leaky_relu", "upfirdn2d"]


def fused_leaky_relu(
    input: Tensor, bias: Tensor | None = None, negative_slope: float = 0.2, scale: float = 2**0.5
) -> Tensor:
    """Computes `leaky_relu(input + bias) * scale` in one pass, as `cvops.fused_bias_leakyrelu`.

    Args:
        input: (N, C, ...).
        bias: (C,), or None for no bias.
        negative_slope: the slope below zero.
        scale: the gain that multiplies the result.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> fused_leaky_relu(torch.tensor([[-4.0, 1]]), negative_slope=0.5, scale=1)
        tensor([[-2.,  1.]])
    """
    return fused_bias_leakyrelu(input, bias, negative_slope, scale)


class FusedLeakyReLU(nn.Module):
    """Adds a learned bias to each channel, applies a leaky ReLU, and scales the result.

    Args:
        channel: the number of channels, C.
        bias: whether to have a bias. It starts at zero.
        negative_slope: the slope below zero.
        scale: the gain that multiplies the result.

    Shape:
        - Input: (N, C, ...).
        - Output: the same.

    State dict:
        - `bias`: (C,), unless `bias=False`.

    Example:
        >>> layer = FusedLeakyReLU(2, negative_slope=0.5, scale=2)
        >>> layer(torch.tensor([[-4.0, 1]])).tolist(), list(layer.state_dict())
        ([[-4.0, 2.0]], ['bias'])
    """

    bias: nn.Parameter | None

    def __init__(
        self, channel: int, bias: bool = True, negative_slope: float = 0.2, scale: float = 2**0.5
    ) -> None:
        super().__init__()
        if isinstance(bias, float):
            raise ValueError(
                f"FusedLeakyReLU: bias is {bias}; expected a bool. Ports whose layer has no such "
                "argument must pass negative_slope and scale by keyword"
            )
        self.register_parameter("bias", nn.Parameter(torch.zeros(channel)) if bias else None)
        self.negative_slope, self.scale = negative_slope, scale

    def forward(self, input: Tensor) -> Tensor:
        return fused_leaky_relu(input, self.bias, self.negative_slope, self.scale)
