"""Registers the plans of plans.cpp, with the limits beyond which another backend takes a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from cvops.backends.common.core.native import double_backward_of_linear, planned, register

# A call whose input and output have fewer elements than this takes only a few microseconds.
_BRIEF = 2**13

# These functions take an op's arguments after `input`. They return how many bins a box has, and how
# many regions and classes share an image's channels (`Shape` in boxes.h).
Counts = Callable[..., tuple[int, int, int]]


def _plain(rois: Tensor, size: Sequence[int], *_: Any) -> tuple[int, int, int]:
    return size[0] * size[1], 1, 1


def _deformable(rois: Tensor, offset: Any, size: Sequence[int], *_: Any) -> tuple[int, int, int]:
    return size[0] * size[1], 1, 1


def _region_per_bin(rois: Tensor, size: Sequence[int], *_: Any) -> tuple[int, int, int]:
    return size[0] * size[1], size[0] * size[1], 1


def _by_parts(
    rois: Tensor,
    offset: Tensor | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    group_size: int,
    *_: Any,
) -> tuple[int, int, int]:
    return pooled_size**2, group_size**2, 1 if offset is None else offset.shape[1] // 2


def _refuse(counts: Counts, input: Tensor, rois: Tensor, *options: Any) -> str | None:
    """The kernels give bins, pixels and channels 32-bit indices."""
    bins, regions, classes = counts(rois, *options)
    images, channels, height, width = input.shape
    if rois.shape[0] * classes * bins >= 2**30 or channels >= 2**18:
        return "it takes fewer than 2^30 bins and 2^18 channels"
    if height * width >= 2**30 or images * classes * regions * (height + 1) >= 2**30:
        return "it takes fewer than 2^30 pixels an image, and as many rows in all"
    return None


def _refuse_pyramid(map0: Tensor, rois: Tensor, levels: Tensor | None, *rest: Any) -> str | None:
    *other_maps, output_size, _scales, _sampling_ratio, _aligned, _finest_scale = rest
    for maps in map0, *other_maps:
        if maps is not None and (reason := _refuse(_plain, maps, rois, output_size)):
            return reason
    return None


def _is_brief(counts: Counts, input: Tensor, rois: Tensor, *options: Any) -> bool:
    bins, regions, _ = counts(rois, *options)
    return input.numel() + rois.shape[0] * bins * input.shape[1] // regions < _BRIEF


def _is_brief_backward(grad: Tensor, input: Tensor, *_: Any) -> bool:
    return input.numel() + grad.numel() < _BRIEF


def _of_input_alone(gradients: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    """Adapts a backward plan that takes no `needs`, and returns one gradient."""
    return lambda *args: [gradients(*args[:-1])]


def _register_pooling(op: str, counts: Counts, has_offsets: bool = False) -> None:
    forward = planned(op, partial(_is_brief, counts))
    gradients = planned(f"{op}_gradients", _is_brief_backward)
    backward = gradients if has_offsets else _of_input_alone(gradients)
    register(op, forward, backward, partial(_refuse, counts))


_precise_gradients = planned("prroi_pool_gradients")
_blend, _blend_gradients = planned("blend_orientations"), planned("blend_orientations_gradients")


def _precise_backward(*args: Any) -> list[Tensor | None]:
    grad_input, box_terms = _precise_gradients(*args)
    # The image index, which is a box's first column, has no gradient.
    return [grad_input, None if box_terms is None else F.pad(box_terms.sum(1), (1, 0))]


for _op in "roi_align", "roi_align_rotated", "roi_pool", "roi_pool_rounded":
    _register_pooling(_op, _plain)
for _op in "ps_roi_align", "ps_roi_pool":
    _register_pooling(_op, _region_per_bin)
_register_pooling("deform_roi_pool", _deformable, has_offsets=True)
_register_pooling("deform_psroi_pool", _by_parts, has_offsets=True)
register(
    "pyramid_roi_align",
    planned("pyramid_roi_align"),
    planned("pyramid_roi_align_gradients"),
    _refuse_pyramid,
)
register("prroi_pool", planned("prroi_pool"), _precise_backward)
register(
    "border_align", planned("border_align"), _of_input_alone(planned("border_align_gradients"))
)
register("feature_taps", planned("feature_taps"))
register(
    "blend_orientations",
    _blend,
    lambda *, grad, angles, num_orientations: [_blend_gradients(grad, angles, num_orientations)],
    double_backward=double_backward_of_linear(_blend),
)
