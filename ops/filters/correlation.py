"""The cost volume of two feature maps (Dosovitskiy et al., "FlowNet", 2015)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from cvops.ops.core._arguments import (
    Size,
    describe,
    linear_in_first,
    per_axis,
    split_axis,
)
from cvops.ops.filters._strided_correlation import Axis, phases_of, strided_costs
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_axes, check_range, check_tensor
from cvops.registry.tensors import reshaped, widened

__all__ = ["Correlation", "CorrelationFunction"]

_MAX_DISPLACEMENT, _MAX_STEP, _MAX_KERNEL, _MAX_STRIDE = 2**9, 2**10, 2**10, 2**28


def _check(
    input1: Tensor, input2: Tensor, max_displacement: int, dilation_patch: Sequence[int]
) -> None:
    shape = check_tensor("input1", input1, FLOAT_DTYPES, "N, C, H, W", None, None, None, None)
    check_tensor("input2", input2, (input1.dtype,), "N, C, H, W", *shape)
    check_range("max_displacement", max_displacement, 0, _MAX_DISPLACEMENT)
    check_axes("dilation_patch", dilation_patch, 2, 1, _MAX_STEP)


# The operator correlates single pixels, and returns (N, displacements, H, W). `_correlate` adds
# patches, strides and padding around it.
operator = Operator(
    "correlation",
    "Tensor input1, Tensor input2, int max_displacement, int[2] dilation_patch",
    differentiable=("input1", "input2"),
    check=_check,
    saves=linear_in_first,
    output=lambda *, input1, max_displacement: input1.new_empty(
        input1.shape[0], (2 * max_displacement + 1) ** 2, *input1.shape[2:]
    ),
    multiply_adds=lambda *, input1, max_displacement: (
        input1.numel() * (2 * max_displacement + 1) ** 2
    ),
)


class _Patches(NamedTuple):
    """The pixels whose costs each output sums, as a convolution with ones would."""

    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def check(self) -> None:
        check_axes("correlation: kernel_size", self.kernel_size, 2, 1, _MAX_KERNEL)
        check_axes("correlation: stride", self.stride, 2, 1, _MAX_STRIDE)
        check_axes("correlation: padding", self.padding, 2, 0, _MAX_STRIDE)
        check_axes("correlation: dilation", self.dilation, 2, 1, _MAX_STRIDE)

    def spans(self, sides: Sequence[int]) -> list[int]:
        """Returns, for each axis, how many positions of the padded map a patch can start at."""
        axes = zip(sides, self.kernel_size, self.padding, self.dilation)
        spans = [side + 2 * pad - d * (k - 1) for side, k, pad, d in axes]
        if spans[0] < 1 or spans[1] < 1:
            raise ValueError(
                f"correlation: kernel_size={self.kernel_size} and dilation={self.dilation} exceed "
                f"the padded map, {tuple(side + 2 * pad for side, pad in zip(sides, self.padding))}"
            )
        return spans

    def taps(self) -> list[tuple[int, ...]]:
        return list(product(*(range(0, k * d, d) for k, d in zip(self.kernel_size, self.dilation))))

    def should_subsample(self, channels: int, radius: int, steps: Sequence[int]) -> bool:
        """Returns whether subsampled maps take less memory than the costs of every pixel."""
        if self.padding[0] > _MAX_STEP or self.padding[1] > _MAX_STEP:
            return True
        if math.prod(self.stride) <= math.prod(self.kernel_size):
            return False
        if any(step > 16 * math.gcd(stride, step) for stride, step in zip(self.stride, steps)):
            # The subsampled maps would need wide margins.
            return False
        phases = math.prod([phases_of(*axis, radius) for axis in zip(self.stride, steps)])
        costs, taps = (2 * radius + 1) ** 2, math.prod(self.kernel_size)
        return taps * (2 * channels * phases + costs) < math.prod(self.stride) * costs


def _sum_over_patches(
    input1: Tensor, input2: Tensor, radius: int, steps: Sequence[int], patches: _Patches
) -> Tensor:
    sides, stride, (top, left) = input1.shape[2:], patches.stride, patches.padding
    spans = patches.spans(sides)
    if patches.should_subsample(input1.shape[1], radius, steps) and sides[0] * sides[1]:
        outputs = [(span - 1) // step + 1 for span, step in zip(spans, stride)]
        starts = ((y - top, x - left) for y, x in patches.taps())
        axes = ([Axis(*x) for x in zip(sides, outputs, start, stride, steps)] for start in starts)
        terms = [strided_costs(operator, input1, input2, radius, each) for each in axes]
    else:
        costs = F.pad(operator(input1, input2, radius, steps), (left, left, top, top))
        costs = split_axis(costs, 1, (2 * radius + 1,) * 2)
        terms = [
            costs[..., y : y + spans[0] : stride[0], x : x + spans[1] : stride[1]]
            for y, x in patches.taps()
        ]
    return sum(terms[1:], terms[0])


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
    patches = _Patches(*(per_axis(x) for x in (kernel_size, stride, padding, dilation)))
    options = max_displacement, per_axis(dilation_patch)
    patches.check()
    if (patches.kernel_size, patches.stride, patches.padding) == ((1, 1), (1, 1), (0, 0)):
        costs, side = operator(input1, input2, *options), 2 * max_displacement + 1
        return reshaped(costs, (costs.shape[0], side, side, *costs.shape[2:]))
    _check(input1, input2, *options)
    sums = _sum_over_patches(widened(input1), widened(input2), *options, patches)
    return sums.to(input1.dtype, copy=True, memory_format=torch.contiguous_format)


class CorrelationFunction:
    """mmcv's class form of `Correlation`.

    `apply` takes the two maps, and then the arguments of that layer's constructor. Its `padding`
    defaults to 1, where the layer's defaults to 0.
    """

    apply = staticmethod(_correlate)


class Correlation(nn.Module):
    """FlowNet's correlation layer, which computes the cost volume between two feature maps.

    For each pixel of the first map and each displacement, it takes the dot product of that pixel's
    channels with those of the displaced pixel in the second map. It then sums these over a patch.
    Pixels outside a map count as zero, and nothing is normalised.

    Options other than `max_displacement` are an int or (height, width).

    Args:
        kernel_size: the size of the patch.
        max_displacement: D. The displacements run from -D to D steps along each axis.
        stride: the step between patches.
        padding: the zeros added to each side of the maps.
        dilation: the spacing of the pixels within a patch.
        dilation_patch: the pixels in one step of displacement.

    Shape:
        - Input: `input1` and `input2`, both (N, C, H, W) and of the same dtype.
        - Output: (N, 2D + 1, 2D + 1, Ho, Wo), with the vertical displacement before the horizontal
            one. Ho and Wo are the output size of a convolution with the patch as its kernel.

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> first, second = torch.tensor([[[[1.0, 0, 0]]]]), torch.tensor([[[[0.0, 1, 0]]]])
        >>> costs = Correlation(max_displacement=1)(first, second)
        >>> costs[0, :, :, 0, 0]  # the first pixel matches one step to the right
        tensor([[0., 0., 0.],
                [0., 0., 1.],
                [0., 0., 0.]])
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
        """Correlates two maps (N, C, H, W), and returns costs (N, 2D + 1, 2D + 1, Ho, Wo)."""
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
