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
    """Computes `conv2d` at the output pixels where the mask is positive, and zero elsewhere.

    Args:
        features: (N, C, H, W).
        mask: (N, Ho, Wo), as bools, integers or floats. It gets no gradient.
        weight: (O, C, kh, kw).
        bias: (O,), or None. It is added only where the mask is positive.
        padding: the zeros added to each side, as an int or (height, width).
        stride: must be 1.

    Returns:
        (N, O, Ho, Wo) in the dtype of `features`.

    Example:
        >>> import torch
        >>> mask = torch.tensor([[[True, False]]])
        >>> masked_conv2d(torch.ones(1, 2, 1, 2), mask, torch.ones(1, 2, 1, 1), torch.ones(1))
        tensor([[[[3., 0.]]]])
    """
    if per_axis(stride) != (1, 1):
        raise ValueError(f"masked_conv2d: stride is {stride}; expected 1")
    return _operator(features, mask, weight, bias, per_axis(padding))


class MaskedConv2dFunction:
    """mmcv's class form of `masked_conv2d`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `features` (N, C, H, W), `mask` (N, Ho, Wo), `weight` (O, C, kh, kw), and `bias`
            (O,) or None.
        - Output: (N, O, Ho, Wo).

    State dict:
        None.

    Example:
        >>> import torch
        >>> features, mask = torch.ones(1, 2, 1, 2), torch.tensor([[[True, False]]])
        >>> MaskedConv2dFunction.apply(features, mask, torch.ones(1, 2, 1, 1), None)
        tensor([[[[2., 0.]]]])
    """

    apply = staticmethod(masked_conv2d)


class MaskedConv2d(nn.Conv2d):
    """A convolution that can be restricted to the output pixels where a mask is positive.

    Called without a mask, it is `torch.nn.Conv2d`. With a mask it is `masked_conv2d`, and the other
    pixels of the result are zero.

    Args:
        in_channels: C, the input's channels.
        out_channels: O, the result's channels.
        kernel_size: an int or (kh, kw).
        stride: as in `torch.nn.Conv2d`. A call with a mask needs 1.
        padding: as in `torch.nn.Conv2d`. A call with a mask needs numbers, not a string.
        dilation: as in `torch.nn.Conv2d`. A call with a mask needs 1.
        groups: as in `torch.nn.Conv2d`. A call with a mask needs 1.
        bias: whether to add a learned bias.

    Shape:
        - Input: `input` (N, C, H, W), and optionally `mask` (N, Ho, Wo).
        - Output: (N, O, Ho, Wo).

    State dict:
        `weight` (O, C / groups, kh, kw), and `bias` (O,) if the layer has one.

    Example:
        >>> import torch
        >>> layer, x = MaskedConv2d(2, 4, 3, padding=1), torch.randn(1, 2, 5, 5)
        >>> mask = torch.eye(5)[None]
        >>> torch.allclose(layer(x, mask), layer(x) * mask, atol=1e-4)
        True
    """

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
