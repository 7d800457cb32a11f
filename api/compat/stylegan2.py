"""The `op` package that PyTorch ports of StyleGAN2 carry: `from op import ...` becomes this."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from cvops.ops.filters.fused_bias_leakyrelu import fused_bias_leakyrelu
from cvops.ops.filters.upfirdn2d import upfirdn2d_v1 as upfirdn2d

__all__ = ["FusedLeakyReLU", "fused_leaky_relu", "upfirdn2d"]


def fused_leaky_relu(
    input: Tensor, bias: Tensor | None = None, negative_slope: float = 0.2, scale: float = 2**0.5
) -> Tensor:
    """`cvops.fused_bias_leakyrelu` of (N, C, ...), with an optional bias (C,).

    Example:
        >>> fused_leaky_relu(torch.tensor([[-4.0, 1]]), negative_slope=0.5, scale=1)
        tensor([[-2.,  1.]])
    """
    return fused_bias_leakyrelu(input, bias, negative_slope, scale)


class FusedLeakyReLU(nn.Module):
    """`fused_leaky_relu` as a layer, whose bias starts at zero."""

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
