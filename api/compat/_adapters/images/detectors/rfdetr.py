"""Translates the call of rfdetr's deformable attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from cvops.compat import Declined
from cvops.compat._adapters._shared.grid_sample_attention import Sizes, attend


def attend_channels_first(
    known_samplers: Sequence[Callable[..., Tensor]],
    /,
    value: Tensor,
    value_spatial_shapes: Sizes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: Sizes | None = None,
    grid_sample: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Takes `value` as (N, M, D, S)."""
    if grid_sample is not None and not any(grid_sample is each for each in known_samplers):
        raise Declined("it is given a sampler that cvops does not know")
    sizes = value_spatial_shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    return attend(value.permute(0, 3, 1, 2), sizes, sampling_locations, attention_weights)
