"""StyleGAN2's 4 x 4 filter on 8 x 128 maps of 256 x 256, and StyleGAN3's 12 separable taps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops import upfirdn2d
from cvops.tools.workloads import Peers, Workload
from cvops.tools.workloads.core import _peers


def _arguments(
    images: int, side: int, taps: int, up: int, down: int, *padding: int
) -> tuple[Any, ...]:
    filter = torch.tensor([1.0, 3, 3, 1]) / 8 if taps == 4 else torch.kaiser_window(taps, False, 6)
    input = torch.randn(images, 128, side, side, requires_grad=True)
    return input, filter.outer(filter) if taps == 4 else filter, up, down, (*padding, *padding)


def _eager(input: Tensor, filter: Tensor, up: int, down: int, padding: tuple[int, ...]) -> Tensor:
    images, channels, height, width = input.shape
    if up > 1:
        cells = F.pad(input[:, :, :, None, :, None], (0, up - 1, 0, 0, 0, up - 1))
        input = cells.view(images, channels, height * up, width * up)
    maps, taps = F.pad(input, padding), filter.flip(list(range(filter.dim()))).to(input.dtype)
    passes = (
        [(taps, (down, down))]
        if taps.dim() == 2
        else [(taps[None], (1, down)), (taps[:, None], (down, 1))]
    )
    for kernel, stride in passes:
        maps = F.conv2d(maps, kernel.expand(channels, 1, -1, -1), stride=stride, groups=channels)
    return maps


def _not_separable(*sizes: int) -> tuple[Any, ...]:
    input, filter, *rest = _arguments(*sizes)
    return input, filter[:, None].minimum(filter), *rest


def _channels_last(*sizes: int) -> tuple[Any, ...]:
    input, *rest = _arguments(*sizes)
    return input.detach().contiguous(memory_format=torch.channels_last).requires_grad_(), *rest


def _workload(
    *sizes: int, arguments: Callable[..., tuple[Any, ...]] = _arguments, **fields: Any
) -> Workload:
    peers: Peers = {"eager": lambda: _eager, "mmcv": partial(_peers.mmcv, "upfirdn2d")}
    return Workload(upfirdn2d, partial(arguments, *sizes), peers, **fields)


_STYLEGAN2 = {
    "upfirdn_blur": (8, 257, 4, 1, 1, 1, 1),
    "upfirdn_up": (8, 128, 4, 2, 1, 2, 1),
    "upfirdn_down": (8, 256, 4, 1, 2, 1, 1),
}

WORKLOADS = {
    **{name: _workload(*sizes) for name, sizes in _STYLEGAN2.items()},
    "upfirdn_small": _workload(8, 33, 4, 1, 1, 1, 1, quick=True),
    "upfirdn_separable_up": _workload(8, 128, 12, 2, 1, 6, 5),
    "upfirdn_separable_down": _workload(8, 256, 12, 1, 2, 5, 5),
    "upfirdn_6x6": _workload(8, 256, 6, 1, 1, 3, 2, arguments=_not_separable),
    "upfirdn_12x12_down": _workload(8, 256, 12, 1, 2, 5, 5, arguments=_not_separable),
    "upfirdn_blur_odd": _workload(8, 256, 4, 1, 1, 2, 2, near="upfirdn_blur"),
    "upfirdn_up_odd": _workload(8, 127, 4, 2, 1, 2, 2, near="upfirdn_up"),
    "upfirdn_down_odd": _workload(8, 255, 4, 1, 2, 1, 1, near="upfirdn_down"),
    **{
        f"{name}_channels_last": _workload(*sizes, arguments=_channels_last, near=name)
        for name, sizes in _STYLEGAN2.items()
    },
}
