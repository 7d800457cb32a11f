"""StyleGAN2's activation (Karras et al., 2020), which is a case of `bias_act`."""

from __future__ import annotations

import torch
from torch import Tensor, fx, nn

from cvops.ops.core._arguments import describe
from cvops.ops.filters.bias_act import bias_act

__all__ = ["FusedBiasLeakyReLU", "FusedBiasLeakyReLUFunction", "fused_bias_leakyrelu"]


@fx.wrap
def _in_dtype_of(input: Tensor, bias: Tensor | None) -> Tensor | None:
    if bias is not None and bias.dtype != input.dtype and input.is_floating_point():
        return bias.to(input.dtype)
    return bias


def fused_bias_leakyrelu(
    input: Tensor, bias: Tensor | None, negative_slope: float = 0.2, scale: float = 2**0.5
) -> Tensor:
    """Computes `scale * leaky_relu(input + bias, negative_slope)`.

    Args:
        input: (N, C, ...).
        bias: (C,), which is cast to input's dtype; or None.
        negative_slope: the slope below zero and at zero, before scaling.
        scale: multiplies the result.

    Returns:
        A tensor of input's shape and dtype, which is channels-last if input is. The backward pass
        reads it, so it must not be changed in place before then.

    Example:
        >>> fused_bias_leakyrelu(torch.tensor([[-3.0, 1]]), torch.ones(2), 0.5, 3)
        tensor([[-3.,  6.]])
    """
    return bias_act(input, _in_dtype_of(input, bias), 1, "lrelu", negative_slope, scale)


def bias_leakyrelu_ref(
    x: Tensor, bias: Tensor | None, negative_slope: float = 0.2, scale: float = 2**0.5
) -> Tensor:
    """mmcv's name for `fused_bias_leakyrelu` on the CPU."""
    return fused_bias_leakyrelu(x, bias, negative_slope, scale)


class FusedBiasLeakyReLUFunction:
    """`fused_bias_leakyrelu` as mmcv spells it: `FusedBiasLeakyReLUFunction.apply(...)`."""

    apply = staticmethod(fused_bias_leakyrelu)


class FusedBiasLeakyReLU(nn.Module):
    """`fused_bias_leakyrelu` as a layer, whose bias starts at zero."""

    def __init__(
        self, num_channels: int, negative_slope: float = 0.2, scale: float = 2**0.5
    ) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(num_channels))
        self.negative_slope, self.scale = negative_slope, scale

    def forward(self, input: Tensor) -> Tensor:
        return fused_bias_leakyrelu(input, self.bias, self.negative_slope, self.scale)

    def extra_repr(self) -> str:
        return f"{len(self.bias)}, {describe(self, 'negative_slope', 'scale')}"
