"""The launchers of prroi_pool and border_align, whose kernels need channels-last maps."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends import cpu, cuda
from cvops.backends.common.core.layout import as_gradient_of, channels_first, channels_last
from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, register
from cvops.registry.tensors import widened


def _channels_last(maps: Tensor) -> Tensor:
    return channels_last(widened(maps))


def _needs_order(sums: Tensor, boxes: int) -> bool:
    """Whether to sum the gradient in a fixed order. If not, a GPU uses atomic adds."""
    # gradcheck, which uses float64, requires two backward passes to agree exactly.
    is_small = boxes <= 64 or sums.dtype is torch.float64
    return sums.is_cpu or is_small or torch.are_deterministic_algorithms_enabled()


def _precise(features: Tensor, rois: Tensor, size: Sequence[int], scale: float) -> Tensor:
    maps = _channels_last(features)
    bins = new_output(maps, (len(rois), *size, maps.shape[3]))
    launch(
        "prroi_pool",
        maps,
        as_dense(rois, maps.dtype),
        bins,
        None,
        scale=scale,
        into_maps=False,
        in_order=True,
    )
    return channels_first(bins).to(features.dtype)


def _precise_backward(
    grad: Tensor,
    features: Tensor,
    rois: Tensor,
    size: Sequence[int],
    scale: float,
    needs: list[bool],
) -> list[Tensor | None]:
    bins = _channels_last(grad)
    boxes, (images, channels, *sides) = as_dense(rois, bins.dtype), features.shape
    if needs[0]:
        sums = new_output(bins, (images, *sides, channels)).zero_()
        options = {"scale": scale, "into_maps": True, "in_order": _needs_order(sums, len(rois))}
        launch("prroi_pool", sums, boxes, bins, None, **options)
    if needs[1]:
        span = (cuda if grad.is_cuda else cpu).library().constants["channels_a_span"]
        terms = bins.new_empty(len(rois), size[0] * size[1] * -(-channels // span), 4)
        launch(
            "prroi_pool",
            _channels_last(features),
            boxes,
            bins,
            terms,
            scale=scale,
            into_maps=False,
            in_order=True,
        )
    gradients = [as_gradient_of(features, sums) if needs[0] else None]
    return [*gradients, torch.nn.functional.pad(terms.sum(1), (1, 0)) if needs[1] else None]


def _border(input: Tensor, boxes: Tensor, steps: int) -> Tensor:
    maps = _channels_last(input)
    result = new_output(maps, (*boxes.shape[:2], 4, maps.shape[3] // 4))
    launch(
        "border_align", maps, as_dense(boxes, maps.dtype), result, None, steps=steps, in_order=True
    )
    return channels_first(result).to(input.dtype)


def _border_backward(
    grad: Tensor, input: Tensor, boxes: Tensor, steps: int, _: list[bool]
) -> list[Tensor]:
    maps = _channels_last(input)
    sums = new_output(maps, maps.shape).zero_()
    operands = maps, as_dense(boxes, maps.dtype), _channels_last(grad), sums
    launch("border_align", *operands, steps=steps, in_order=_needs_order(sums, boxes.shape[1]))
    return [as_gradient_of(input, sums)]


register("prroi_pool", _precise, _precise_backward)
register("border_align", _border, _border_backward)
