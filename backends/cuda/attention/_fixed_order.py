"""The gradient of the sampled features on CUDA, summed in the same order on every run.

It sorts the sampling points by bilinear cell with torch's stable sort, and gather.cuh then sums
each pixel's terms in that order. Deformable attention and DCNv3/v4 both use it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.native import launch

# Up to this many points, the order is always fixed, because gradcheck requires repeatable results.
_ALWAYS_SORTED = 2**13


def needs_fixed_order(features: Tensor, points: int) -> bool:
    return (
        points <= _ALWAYS_SORTED
        or features.dtype == torch.float64
        or torch.are_deterministic_algorithms_enabled()
    )


def value_gradient(
    grad: Tensor,
    shape: Sequence[int],
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    references: Tensor | None,
    in_pixels: bool,
) -> Tensor:
    """Returns the gradient of a value of `shape`, which is (N, S, M, D).

    The tensors must already have the dtypes and layouts that the kernels read. `in_pixels` says
    that the locations are in pixels, as DCNv3's are, and not normalised.
    """
    grad_value = grad.new_empty(size=shape)
    tensors: list[Any] = [grad_value, locations, weights, references, grad]
    (images,) = launch("ms_deform_attn_images_at_once", grad_value, weights)
    for first in range(0, shape[0], images):
        target, *points, grad_output = (
            x if x is None or images >= shape[0] else x[first : first + images] for x in tensors
        )
        problem = target, shapes, starts, *points
        keys = target.new_empty(points[1].numel(), dtype=torch.int32)
        launch("ms_deform_attn_keys", *problem, keys, in_pixels=in_pixels)
        order = keys.argsort(stable=True)
        launch("ms_deform_attn_gather", *problem, grad_output, order, in_pixels=in_pixels)
    return grad_value
