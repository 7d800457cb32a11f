"""3 x 3 convolutions of a detector's backbone and of video restoration, and a 3 x 3 x 3 one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.ops.convolution._deform_conv import operator
from cvops.tools.workloads import Function, Peers, Workload
from cvops.tools.workloads.core import _onnxruntime

_C4 = 8, 256, 50, 84


def _arguments(
    size: tuple[int, ...],
    deform_groups: int,
    modulated: bool,
    kernel: int = 3,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> tuple[Any, ...]:
    """The offsets have a standard deviation of two pixels."""
    images, channels, *sides = size
    rank, inputs = len(sides), channels // groups
    taps, sides = deform_groups * kernel**rank, [math.ceil(side / stride) for side in sides]
    tensors = (
        torch.randn(size),
        torch.randn(images, rank * taps, *sides) * 2,
        torch.rand(images, taps, *sides) if modulated else None,
        torch.randn(channels, inputs, *(kernel,) * rank) / math.sqrt(inputs * kernel**rank),
        torch.randn(channels) if modulated else None,
    )
    leaves = (None if each is None else each.requires_grad_() for each in tensors)
    options = ((each,) * rank for each in (stride, kernel // 2 * dilation, dilation))
    return *leaves, *options, groups, deform_groups


def _multiply_adds(input: Tensor, offset: Tensor, mask: Any, weight: Tensor, *_: Any) -> float:
    """Counts those of the GEMM, plus one for each interpolation corner of each sample."""
    samples = input.shape[1] * weight[0, 0].numel()
    return offset[:, 0].numel() * (weight.numel() + 2 ** (input.dim() - 2) * samples)


def _product(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Any:
    return groups, offset[:, 0].numel(), weight[0].numel(), len(weight) // groups


def _torchvision() -> Function:
    from torchvision.ops import deform_conv2d

    return lambda input, offset, mask, weight, bias, stride, padding, dilation, *_: deform_conv2d(
        input, offset, weight, bias, stride, padding, dilation, mask
    )


def _mmcv() -> Function:
    import mmcv.ops

    def run(
        input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Any, *options: Any
    ) -> Any:
        if mask is None:
            return mmcv.ops.deform_conv2d(input, offset, weight, *options)
        return mmcv.ops.modulated_deform_conv2d(input, offset, mask, weight, bias, *options)

    return run


def _onnx(deform_groups: int) -> Function:
    run = _onnxruntime.operator("DeformConv", pads=[1] * 4, offset_group=deform_groups)
    return lambda input, offset, mask, weight, bias, *_: run(
        input, weight, offset, *(() if mask is None else (bias, mask))
    )


def _ordinary(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Tensor:
    """Runs the same convolution without offsets. It is timed for comparison, not as a rival."""
    convolve = F.conv2d if input.dim() == 4 else F.conv3d
    return convolve(input, weight, bias, stride, padding, dilation, groups)


def _workload(
    size: tuple[int, ...], deform_groups: int = 1, modulated: bool = True, quick: bool = False
) -> Workload:
    peers: Peers = {"ordinary convolution": lambda: _ordinary}
    planar: Peers = {
        "torchvision": _torchvision,
        "onnxruntime": partial(_onnx, deform_groups),
        "mmcv": _mmcv,
    }
    arguments = partial(_arguments, size, deform_groups, modulated)
    peers = {**planar, **peers} if len(size) == 4 else peers
    return Workload(operator, arguments, peers, quick, work=_multiply_adds, product=_product)


def _c4_neighbour(**changes: int) -> Workload:
    arguments = partial(_arguments, _C4, 1, True, **changes)
    return Workload(
        operator, arguments, {}, near="dcn_v2_c4", work=_multiply_adds, product=_product
    )


WORKLOADS = {
    "dcn_v1_c3": _workload((2, 128, 100, 168), modulated=False),
    "dcn_v2_c4": _workload(_C4),
    "dcn_v2_c5": _workload((1, 512, 25, 42), quick=True),
    "dcn_v2_video": _workload((4, 64, 180, 320), deform_groups=8),
    "dcn_3d": _workload((2, 64, 7, 64, 64), modulated=False),
    "dcn_stride_2": _c4_neighbour(stride=2),
    "dcn_dilation_2": _c4_neighbour(dilation=2),
    "dcn_groups_32": _c4_neighbour(groups=32),
    "dcn_1x1": _c4_neighbour(kernel=1),
    "dcn_5x5": _c4_neighbour(kernel=5),
}
