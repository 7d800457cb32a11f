"""The parts of their declarations that `ps_roi_align` and `ps_roi_pool` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cvops.ops.roi import _roi
from cvops.registry.tensors import Outline


def check(input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float) -> None:
    _roi.check_boxes(input, rois, output_size, spatial_scale)
    bins = output_size[0] * output_size[1]
    if input.shape[1] % bins != 0:
        raise ValueError(
            f"input has {input.shape[1]} channels; "
            f"expected a multiple of the {bins} bins of output_size={tuple(output_size)}"
        )


def saved(needs: list[bool], _: Tensor, input: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Both ops are linear in `input`, so the backward pass needs only its shape and layout."""
    return Outline(input), *rest


def output_channels(input: Tensor, output_size: Sequence[int]) -> int:
    return input.shape[1] // (output_size[0] * output_size[1])


def output(*, input: Tensor, rois: Tensor, output_size: Sequence[int]) -> Tensor:
    return input.new_empty(rois.shape[0], output_channels(input, output_size), *output_size)
