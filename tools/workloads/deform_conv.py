"""3 x 3 convolutions of a detector's backbone and of video restoration, and a 3 x 3 x 3 one."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.ops._deform_conv import operator
from cvops.tools.workloads import Function, Peers, Workload, _onnxruntime


def _arguments(size: tuple[int, ...], deform_groups: int, modulated: bool) -> tuple[Any, ...]:
    """Offsets are about two pixels."""
    images, channels, *sides = size
    rank = len(sides)
    taps, ones = deform_groups * 3**rank, (1,) * rank
    tensors = (
        torch.randn(size),
        torch.randn(images, rank * taps, *sides) * 2,
        torch.rand(images, taps, *sides) if modulated else None,
        torch.randn(channels, channels, *(3,) * rank) / math.sqrt(channels * 3**rank),
        torch.randn(channels) if modulated else None,
    )
    leaves = (None if each is None else each.requires_grad_() for each in tensors)
    return *leaves, ones, ones, ones, 1, deform_groups


def _torchvision() -> Function:
    from torchvision.ops import deform_conv2d

    return lambda input, offset, mask, weight, bias, *options: deform_conv2d(
        input, offset, weight, bias, *options[:3], mask
    )


def _mmcv() -> Function:
    import mmcv.ops

    def run(input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *rest: Any) -> Any:
        if mask is None:
            return mmcv.ops.deform_conv2d(input, offset, weight, *rest[1:])
        return mmcv.ops.modulated_deform_conv2d(input, offset, mask, weight, *rest)

    return run


def _onnx(deform_groups: int) -> Function:
    run = _onnxruntime.operator("DeformConv", pads=[1] * 4, offset_group=deform_groups)
    return lambda input, offset, mask, weight, bias, *_: run(
        input, weight, offset, *(() if mask is None else (bias, mask))
    )


def _ordinary(input: Tensor, offset: Tensor, mask: Any, weight: Tensor, *rest: Any) -> Tensor:
    """No peer, but the limit: the convolution without offsets."""
    return (F.conv2d if input.dim() == 4 else F.conv3d)(input, weight, *rest[:-1])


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
    return Workload(operator, arguments, {**planar, **peers} if len(size) == 4 else peers, quick)


WORKLOADS = {
    "dcn_v1_c3": _workload((2, 128, 100, 168), modulated=False),
    "dcn_v2_c4": _workload((8, 256, 50, 84)),
    "dcn_v2_c5": _workload((1, 512, 25, 42), quick=True),
    "dcn_v2_video": _workload((4, 64, 180, 320), deform_groups=8),
    "dcn_3d": _workload((2, 64, 7, 64, 64), modulated=False),
}
