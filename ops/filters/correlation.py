"""The cost volume of two feature maps (Dosovitskiy et al., "FlowNet", 2015)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch.nn.functional as F
from torch import Tensor, fx, nn

from cvops.ops.core._arguments import Size, describe, function_form, linear_in_first, per_axis
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_axes, check_range, check_tensor
from cvops.registry.tensors import widened

__all__ = ["Correlation", "CorrelationFunction"]

_FARTHEST, _LONGEST_STEP = 2**9, 2**10


def _check(
    input1: Tensor, input2: Tensor, max_displacement: int, dilation_patch: Sequence[int]
) -> None:
    shape = check_tensor("input1", input1, FLOAT_DTYPES, "N, C, H, W", None, None, None, None)
    check_tensor("input2", input2, (input1.dtype,), "N, C, H, W", *shape)
    check_range("max_displacement", max_displacement, 0, _FARTHEST)
    check_axes("dilation_patch", dilation_patch, 2, 1, _LONGEST_STEP)


# Of single pixels: (N, displacement, H, W).
operator = Operator(
    "correlation",
    "Tensor input1, Tensor input2, int max_displacement, int[2] dilation_patch",
    differentiable=("input1", "input2"),
    check=_check,
    saves=linear_in_first,
    output=lambda x, _, reach, __: x.new_empty(x.shape[0], (2 * reach + 1) ** 2, *x.shape[2:]),
    multiply_adds=lambda x, _, reach, __: x.numel() * (2 * reach + 1) ** 2,
)


def _summed(costs: Tensor, *geometry: Sequence[int]) -> Tensor:
    """Over the kernel, as a convolution with ones would."""
    for name, values, lowest in zip(
        ("kernel_size", "stride", "padding", "dilation"), geometry, (1, 1, 0, 1)
    ):
        check_axes(name, values, 2, lowest, _LONGEST_STEP)
    kernel, stride, (top, left), dilation = geometry
    padded = F.pad(costs, (left, left, top, top))
    spans = [side - d * (k - 1) for side, k, d in zip(padded.shape[2:], kernel, dilation)]
    if spans[0] < 1 or spans[1] < 1:
        raise ValueError(
            f"correlation: kernel_size={kernel} and dilation={dilation} exceed the padded map, "
            f"{tuple(padded.shape[2:])}"
        )
    starts = product(*(range(0, k * d, d) for k, d in zip(kernel, dilation)))
    first, *rest = (
        padded[..., y : y + spans[0] : stride[0], x : x + spans[1] : stride[1]] for y, x in starts
    )
    return sum(rest, first).contiguous()


@fx.wrap
def _correlate(
    input1: Tensor,
    input2: Tensor,
    kernel_size: Size = 1,
    max_displacement: int = 1,
    stride: Size = 1,
    padding: Size = 1,
    dilation: Size = 1,
    dilation_patch: Size = 1,
) -> Tensor:
    geometry = [per_axis(x) for x in (kernel_size, stride, padding, dilation)]
    options = max_displacement, per_axis(dilation_patch)
    if geometry[:3] == [(1, 1), (1, 1), (0, 0)]:
        costs = operator(input1, input2, *options)
    else:
        costs = _summed(operator(widened(input1), widened(input2), *options), *geometry).to(
            input1.dtype
        )
    return costs.unflatten(1, (2 * max_displacement + 1,) * 2)


CorrelationFunction = function_form(_correlate)


class Correlation(nn.Module):
    """Sums the products of two maps' channels, with the second shifted by every displacement.

    Args:
        kernel_size, stride, padding, dilation: of the patch that is summed over, as for `conv2d`.
        max_displacement: D, the steps to each side.
        dilation_patch: the pixels of a step.
    """

    def __init__(
        self,
        kernel_size: Size = 1,
        max_displacement: int = 1,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        dilation_patch: Size = 1,
    ) -> None:
        super().__init__()
        self.kernel_size, self.max_displacement, self.stride = kernel_size, max_displacement, stride
        self.padding, self.dilation, self.dilation_patch = padding, dilation, dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        """From two (N, C, H, W), gives (N, 2D + 1, 2D + 1, Ho, Wo). Nothing is normalised."""
        steps = self.stride, self.padding, self.dilation, self.dilation_patch
        return _correlate(input1, input2, self.kernel_size, self.max_displacement, *steps)

    def extra_repr(self) -> str:
        return describe(
            self,
            "kernel_size",
            "max_displacement",
            "stride",
            "padding",
            "dilation",
            "dilation_patch",
        )
