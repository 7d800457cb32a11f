"""A convolution that is wanted only at some positions (Wang et al., "Guided Anchoring", 2019)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from cvops.ops.core._arguments import Size, linear_in_first, per_axis
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, asserted, check_axes, check_tensor

__all__ = ["MaskedConv2d", "MaskedConv2dFunction", "masked_conv2d"]

_MASK_DTYPES = (torch.bool, *FLOAT_DTYPES, *INTEGER_DTYPES)
_MAX_PADDING = 2**28


@asserted
def _check(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]
) -> None:
    images, channels, *sides = check_tensor(
        "features", features, FLOAT_DTYPES, "N, C, H, W", *(None,) * 4
    )
    outputs, _, *kernel = check_tensor(
        "weight", weight, FLOAT_DTYPES, "O, C, kh, kw", None, channels, None, None
    )
    if kernel[0] < 1 or kernel[1] < 1:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected a kernel with taps")
    check_axes("padding", padding, 2, 0, _MAX_PADDING)
    sides = [side + 2 * pad - length + 1 for side, pad, length in zip(sides, padding, kernel)]
    check_tensor("mask", mask, _MASK_DTYPES, "N, Ho, Wo", images, *sides)
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, "O", outputs)


def _output(*, features: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    return features.new_empty(features.shape[0], weight.shape[0], *mask.shape[1:])


_operator = Operator(
    "masked_conv2d",
    "Tensor features, Tensor mask, Tensor weight, Tensor? bias, SymInt[2] padding",
    differentiable=("features", "weight", "bias"),
    check=_check,
    saves=linear_in_first,
    output=_output,
    multiply_adds=lambda *, mask, weight: mask.numel() * weight.numel(),
)


def masked_conv2d(
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Size = 0,
    stride: Size = 1,
) -> Tensor:
    """`conv2d` where the mask is positive, and zero elsewhere.

    Args:
        features: (N, C, H, W).
        mask: (N, Ho, Wo), of any real dtype. It gets no gradient.
        weight: (O, C, kh, kw).
        bias: (O,), or None.
        padding: an int or (height, width).
        stride: must be 1.

    Returns:
        (N, O, Ho, Wo) in the features' dtype.

    Example:
        >>> mask = torch.tensor([[[True, False]]])
        >>> masked_conv2d(torch.ones(1, 2, 1, 2), mask, torch.ones(1, 2, 1, 1), torch.ones(1))
        tensor([[[[3., 0.]]]])
    """
    if per_axis(stride) != (1, 1):
        raise ValueError(f"masked_conv2d: stride is {stride}; expected 1")
    return _operator(features, mask, weight, bias, per_axis(padding))


class MaskedConv2dFunction:
    """`masked_conv2d` as mmcv spells it: `MaskedConv2dFunction.apply(...)`."""

    apply = staticmethod(masked_conv2d)


class MaskedConv2d(nn.Conv2d):
    """`nn.Conv2d`, which with a mask is `masked_conv2d`."""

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
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().forward(input)
        self._check_for_mask()
        padding = cast(tuple[int, ...], self.padding)
        return masked_conv2d(input, mask, self.weight, self.bias, padding, self.stride)

    def _check_for_mask(self) -> None:
        if self.dilation != (1, 1) or self.groups != 1 or isinstance(self.padding, str):
            raise ValueError(
                "MaskedConv2d: with a mask, expected no dilation, one group and padding in numbers"
            )
