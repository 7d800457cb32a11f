"""The launchers of RoI align over a pyramid: roi.py's kernels, once a level, on one result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from cvops.backends.common.core.layout import channels_last
from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_dense,
    as_indices,
    launch,
    launch_packed,
    register,
    working_dtype,
)
from cvops.backends.common.roi.roi import addressable, beyond_32_bits
from cvops.backends.python.roi.pyramid_roi_align import least_area
from cvops.registry.tensors import in_nearest_format, memory_format_of

_MANY_CHANNELS = 16


def _levels(
    first: Tensor, rois: Tensor, levels: Tensor | None, *rest: Any
) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
    """Each one's maps, boxes and options."""
    *others, size, scales, ratio, aligned, finest_scale = rest
    rois = as_dense(rois, working_dtype(first))
    copies = rois.new_empty(len(scales), *rois.shape)
    given = levels if levels is None else as_indices(levels)
    launch("rois_by_level", rois, given, copies, least_area=least_area(finest_scale))
    shared = {"kind": "avg", "size": size, "sampling_ratio": ratio, "aligned": aligned}
    for maps, own, scale in zip([first, *others], copies.unbind(), scales):
        yield maps, own, {**shared, "scale": scale, "is_level": True}


def _forward(first: Tensor, rois: Tensor, *rest: Any) -> Tensor:
    output = new_output(first, (rois.shape[0], first.shape[1], *rest[-5]))
    for maps, own, options in _levels(first, rois, *rest):
        launch_packed("roi_forward", (addressable(maps), own, None, output), options)
    return output


def _backward(grad: Tensor, *args: Any) -> list[Tensor | None]:
    grad, needs = in_nearest_format(grad), args[-1]
    if grad.is_cuda and grad.shape[1] >= _MANY_CHANNELS:  # or each level would make this copy
        grad = channels_last(grad).permute(0, 3, 1, 2)
    gradients: list[Tensor | None] = [None] * len(needs)
    for level, (maps, own, options) in enumerate(_levels(*args[:-1])):
        if needs[level]:
            sums = gradients[level] = new_output(maps, maps.shape, memory_format_of(maps))
            launch_packed("roi_backward", (sums, own, None, grad, sums, None), options)
    return gradients


def _refuse(first: Tensor, rois: Tensor, _: Any, *rest: Any) -> str | None:
    bins = rois.shape[0] * rest[-5][0] * rest[-5][1]
    for maps in first, *rest[: len(rest[-4]) - 1]:
        if reason := beyond_32_bits(maps.shape, bins, 1):
            return reason
    return None


register("pyramid_roi_align", _forward, _backward, _refuse)
