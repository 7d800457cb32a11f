"""DCNv3 and DCNv4 at the four stages of InternImage-T."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops import dcnv3, dcnv4
from cvops.tools.workloads import Function, Workload

_TAPS = 9


def _arguments(
    side: int, groups: int, packed: bool, batch: int = 64, spread: float = 1.0
) -> tuple[Any, ...]:
    size = batch, side, side, groups
    offset, mask = spread * torch.randn(*size, 2 * _TAPS), torch.randn(*size, _TAPS).softmax(-1)
    geometry = [offset.flatten(3), mask.flatten(3)]
    if packed:
        geometry = [F.pad(torch.cat([offset, mask], 4).flatten(3), (0, -3 * groups * _TAPS % 8))]
    tensors = (x.requires_grad_() for x in (torch.randn(*size[:3], 16 * groups), *geometry))
    return *tensors, 3, 1, 1, 1, groups


def _by_grid_sample(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: int,
    stride: int,
    padding: int,
    dilation: int,
    groups: int,
) -> Tensor:
    """Computes DCNv3 in plain PyTorch, for a square map and a 3 x 3 window with stride 1."""
    batch, side, _, _ = input.shape
    steps = torch.arange(side, device=input.device), torch.arange(-1, 2, device=input.device)
    pixels = torch.cartesian_prod(steps[0], steps[0]).flip(1)[:, None, None]
    positions = offset.view(batch, side * side, groups, _TAPS, 2) + pixels
    grid = (positions + torch.cartesian_prod(steps[1], steps[1]) + 0.5) * (2 / side) - 1
    maps = input.permute(0, 3, 1, 2).reshape(batch * groups, -1, side, side)
    samples = F.grid_sample(maps, grid.transpose(1, 2).flatten(0, 1), align_corners=False)
    weights = mask.view(batch, side * side, groups, 1, _TAPS).permute(0, 2, 3, 1, 4).flatten(0, 1)
    return (samples * weights).sum(-1).view(batch, -1, side, side).permute(0, 2, 3, 1).contiguous()


def _dcnv4_extension() -> Function:
    from DCNv4.functions import DCNv4Function

    return lambda input, packed, kernel_size, stride, padding, dilation, groups: (
        DCNv4Function.apply(input, packed, 3, 3, 1, 1, 1, 1, 1, 1, groups, 16, 1.0, 256, 0)
    )


def _v3(side: int, groups: int, *sizes: Any, **fields: Any) -> Workload:
    arguments = partial(_arguments, side, groups, False, *sizes)
    return Workload(dcnv3, arguments, {"grid_sample": lambda: _by_grid_sample}, **fields)


def _v4(side: int, groups: int, *sizes: Any, **fields: Any) -> Workload:
    arguments = partial(_arguments, side, groups, True, *sizes)
    return Workload(dcnv4, arguments, {"dcnv4": _dcnv4_extension}, **fields)


# Each stage has the side of its feature map and its number of groups, for images of 224 x 224.
_STAGES = {1: (56, 4), 2: (28, 8), 3: (14, 16), 4: (7, 32)}

WORKLOADS = {
    **{f"dcnv3_stage_{n}": _v3(*sizes, quick=n == 4) for n, sizes in _STAGES.items()},
    **{f"dcnv4_stage_{n}": _v4(*sizes, quick=n == 4) for n, sizes in _STAGES.items()},
    "dcnv3_one_large_image": _v3(448, 4, 1, near="dcnv3_stage_1"),
    "dcnv3_no_offsets": _v3(56, 4, 64, 0.0, near="dcnv3_stage_1"),
    "dcnv3_far_offsets": _v3(56, 4, 64, 10.0, near="dcnv3_stage_1"),
}
