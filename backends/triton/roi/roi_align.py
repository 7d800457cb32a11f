"""Launchers of RoI align: upright, rotated, and over a feature pyramid."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.python.roi.pyramid_roi_align import least_area
from cvops.backends.triton import backend
from cvops.backends.triton.core.angles import cos_and_sin, float64_refusal
from cvops.backends.triton.core.launch import (
    LazyKernels,
    atomics_refusal,
    block_size,
    ceil_div,
    dtype_refusal,
    launch,
    zeros_for_atomics,
)
from cvops.registry.tensors import in_nearest_format, memory_format_of

kernels = LazyKernels("roi._kernels")

# A copy to channels-last pays from this many channels on.
_FEWEST_COPIED_CHANNELS = 8


class _Pooling(NamedTuple):
    """One feature map, with the arguments of the kernel `align` for it."""

    maps: Tensor
    rois: Tensor
    size: Sequence[int]
    scale: float
    ratio: int
    aligned: bool
    is_max: bool = False
    turns: Tensor | None = None
    levels: Tensor | None = None
    level: int = 0

    def layout(self) -> torch.memory_format:
        """Returns the layout in which the kernel takes the maps."""
        is_wide = self.maps.shape[1] >= _FEWEST_COPIED_CHANNELS
        return torch.channels_last if is_wide else memory_format_of(self.maps)

    def run(self, pooled: Tensor, grad_maps: Tensor | None = None) -> None:
        images, channels, height, width = self.maps.shape
        layout, reads_maps = self.layout(), grad_maps is None or self.is_max
        maps = _in_layout(self.maps, layout, self.maps.dtype) if reads_maps else None
        block_channels = block_size(channels, 64)
        block_bins = block_size(math.prod(self.size), min(1024 // block_channels, 128))
        tiles = ceil_div(math.prod(self.size), block_bins)
        launch(
            kernels.align,
            (len(self.rois) * tiles, ceil_div(channels, block_channels)),
            *(pooled, maps, grad_maps, self.rois, self.turns, self.levels, self.level),
            *(images, height, width, *self.size, self.scale, self.ratio, int(self.aligned)),
            CHANNELS=channels,
            IS_CHANNELS_LAST=layout is torch.channels_last,
            IS_MAX=self.is_max,
            BLOCK_BINS=block_bins,
            BLOCK_CHANNELS=block_channels,
            enable_fp_fusion=False,
        )


def _in_layout(maps: Tensor, layout: torch.memory_format, dtype: torch.dtype) -> Tensor:
    """Converts the maps as `Tensor.to` would, but transposes them several times as fast."""
    maps = in_nearest_format(maps)
    if maps.is_contiguous(memory_format=layout):
        return maps.to(dtype)
    (images, channels, height, width), block_channels = maps.shape, block_size(maps.shape[1], 64)
    result = torch.empty_like(maps, dtype=dtype, memory_format=layout)
    block_pixels = 4096 // block_channels
    launch(
        kernels.transpose,
        (images * ceil_div(height * width, block_pixels), ceil_div(channels, block_channels)),
        *(maps, result, height * width),
        CHANNELS=channels,
        TO_CHANNELS_LAST=layout is torch.channels_last,
        BLOCK_PIXELS=block_pixels,
        BLOCK_CHANNELS=block_channels,
        num_warps=8,
    )
    return result


def _upright(
    input: Tensor, rois: Tensor, size: Any, scale: float, ratio: int, mode: str, aligned: bool
) -> Iterator[_Pooling]:
    yield _Pooling(input, rois.float().contiguous(), size, scale, ratio, aligned, mode == "max")


def _rotated(
    input: Tensor, rois: Tensor, size: Any, scale: float, ratio: int, aligned: bool, clockwise: bool
) -> Iterator[_Pooling]:
    rois = rois.float().contiguous()
    turns = cos_and_sin(-rois[:, 5] if clockwise else rois[:, 5])
    yield _Pooling(input, rois, size, scale, ratio, aligned, turns=turns)


def _pyramid(map0: Tensor, rois: Tensor, levels: Tensor | None, *rest: Any) -> Iterator[_Pooling]:
    *other_maps, size, scales, ratio, aligned, finest_scale = rest
    rois = rois.float().contiguous()
    if levels is None:
        area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
        levels = (area >= 0).long() - 1
        for level in range(1, len(scales)):
            levels += area >= least_area(finest_scale) * 4**level
    else:
        levels = torch.where(levels < len(scales), levels.long(), -1)
    for level, (maps, scale) in enumerate(zip((map0, *other_maps), scales)):
        yield _Pooling(maps, rois, size, scale, ratio, aligned, levels=levels, level=level)


def _forward(describe: Callable[..., Iterator[_Pooling]], *args: Any) -> Tensor:
    poolings = list(describe(*args))
    first = poolings[0]
    output = first.maps.new_empty(len(first.rois), first.maps.shape[1], *first.size)
    for pooling in poolings:
        pooling.run(output)
    return output


def _backward(
    describe: Callable[..., Iterator[_Pooling]], grad: Tensor, *rest: Any
) -> list[Tensor | None]:
    *args, needs = rest
    gradients: list[Tensor | None] = [None] * len(needs)
    for pooling in describe(*args):
        if needs[pooling.level]:
            maps, layout = pooling.maps, pooling.layout()
            axis = 3 if layout is torch.channels_last else 1
            sums = zeros_for_atomics(maps.movedim(1, axis)).movedim(axis, 1)
            grad = _in_layout(grad, layout, grad.dtype)
            pooling.run(grad, sums)
            gradients[pooling.level] = _in_layout(sums, memory_format_of(maps), maps.dtype)
    return gradients


def _refusal(rois: Tensor, size: Sequence[int], *every_map: Tensor | None) -> str | None:
    for maps in every_map:
        if maps is not None:
            images, channels, height, width = maps.shape
            if channels >= 2**18 or height * width >= 2**30 or images >= 2**31:
                return "it takes fewer than 2^31 images, 2^18 channels and 2^30 pixels an image"
    if rois.shape[0] * size[0] * size[1] >= 2**31:
        return "it takes fewer than 2^31 bins"
    return dtype_refusal(*every_map) or atomics_refusal()


def _refuse_upright(input: Tensor, rois: Tensor, size: Sequence[int], *_: Any) -> str | None:
    return _refusal(rois, size, input)


def _refuse_rotated(input: Tensor, rois: Tensor, size: Sequence[int], *_: Any) -> str | None:
    return _refusal(rois, size, input) or float64_refusal(input)


def _refuse_pyramid(map0: Tensor, rois: Tensor, levels: Tensor | None, *rest: Any) -> str | None:
    *other_maps, size, _scales, _ratio, _aligned, _finest_scale = rest
    return _refusal(rois, size, map0, *other_maps)


for _op, _describe, _refuse in (
    ("roi_align", _upright, _refuse_upright),
    ("roi_align_rotated", _rotated, _refuse_rotated),
    ("pyramid_roi_align", _pyramid, _refuse_pyramid),
):
    backend.register(_op, partial(_forward, _describe), partial(_backward, _describe), _refuse)
