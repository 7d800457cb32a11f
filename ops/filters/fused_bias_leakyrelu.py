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
    """mmcv's class form of `fused_bias_leakyrelu`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `input` (N, C, ...), and `bias` (C,) or None.
        - Output: the shape of `input`.

    State dict:
        None.

    Example:
        >>> import torch
        >>> FusedBiasLeakyReLUFunction.apply(torch.tensor([[-3.0, 1]]), torch.ones(2), 0.5, 3)
        tensor([[-3.,  6.]])
    """

    apply = staticmethod(fused_bias_leakyrelu)


class FusedBiasLeakyReLU(nn.Module):
    """StyleGAN2's activation: `scale * leaky_relu(input + bias, negative_slope)`.

    The bias is learned, and starts at zero. The backward pass reads the result, so that must not be
    changed in place before then.

    Args:
        num_channels: C, the input's channels.
        negative_slope: the slope below zero and at zero, before scaling.
        scale: multiplies the result.

    Shape:
        - Input: (N, C, ...).
        - Output: the same shape.

    State dict:
        `bias` (C,).

    Example:
        >>> import torch
        >>> FusedBiasLeakyReLU(2, negative_slope=0.5, scale=2)(torch.tensor([[-3.0, 1]])).tolist()
        [[-3.0, 2.0]]
    """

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
