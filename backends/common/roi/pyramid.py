"""The launchers of RoI align over a feature pyramid.

They run roi.py's kernels once per level. Each run writes only its own boxes' rows of the output.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
from cvops.backends.common.roi.roi import NO_EXTRAS, addressable, beyond_32_bits
from cvops.backends.python.roi.pyramid_roi_align import least_area
from cvops.registry.tensors import in_nearest_format, memory_format_of

_MANY_CHANNELS = 16


class _Call(NamedTuple):
    """The op's arguments. The maps after the last of `spatial_scales` are None."""

    map0: Tensor
    rois: Tensor
    levels: Tensor | None
    map1: Tensor | None
    map2: Tensor | None
    map3: Tensor | None
    map4: Tensor | None
    map5: Tensor | None
    map6: Tensor | None
    map7: Tensor | None
    output_size: Sequence[int]
    spatial_scales: Sequence[float]
    sampling_ratio: int
    aligned: bool
    finest_scale: float

    def maps(self) -> list[Tensor]:
        every = (
            self.map0,
            self.map1,
            self.map2,
            self.map3,
            self.map4,
            self.map5,
            self.map6,
            self.map7,
        )
        return [each for each in every if each is not None]


def _levels(call: _Call) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
    """Yields each level's feature maps, boxes and kernel options."""
    rois = as_dense(call.rois, working_dtype(call.map0))
    copies = rois.new_empty(len(call.spatial_scales), *rois.shape)
    given = None if call.levels is None else as_indices(call.levels)
    launch("rois_by_level", rois, given, copies, least_area=least_area(call.finest_scale))
    shared = dict(
        NO_EXTRAS,
        kind="avg",
        size=call.output_size,
        sampling_ratio=call.sampling_ratio,
        aligned=call.aligned,
        is_level=True,
    )
    for maps, level_rois, scale in zip(call.maps(), copies.unbind(), call.spatial_scales):
        yield maps, level_rois, {**shared, "scale": scale}


def _forward(*args: Any) -> Tensor:
    call = _Call(*args)
    output = new_output(call.map0, (call.rois.shape[0], call.map0.shape[1], *call.output_size))
    for maps, level_rois, options in _levels(call):
        launch_packed("roi_forward", (addressable(maps), level_rois, None, output), options)
    return output


def _backward(grad: Tensor, *rest: Any) -> list[Tensor | None]:
    *args, needs = rest
    grad = in_nearest_format(grad)
    # Without this, the CUDA kernel would make the same channels-last copy for every level.
    if grad.is_cuda and grad.shape[1] >= _MANY_CHANNELS:
        grad = channels_last(grad).permute(0, 3, 1, 2)
    gradients: list[Tensor | None] = [None] * len(needs)
    for level, (maps, level_rois, options) in enumerate(_levels(_Call(*args))):
        if needs[level]:
            gradient = gradients[level] = new_output(maps, maps.shape, memory_format_of(maps))
            launch_packed(
                "roi_backward", (gradient, level_rois, None, grad, gradient, None), options
            )
    return gradients


def _refuse(*args: Any) -> str | None:
    call = _Call(*args)
    rows, columns = call.output_size
    for maps in call.maps():
        if reason := beyond_32_bits(maps.shape, call.rois.shape[0] * rows * columns, 1):
            return reason
    return None


register("pyramid_roi_align", _forward, _backward, _refuse)
