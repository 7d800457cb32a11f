from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.roi import roi_align


def least_area(finest_scale: float) -> float:
    """Of level 0, if one lay below. The slack keeps 112 x 112 on its level after rounding."""
    return finest_scale * finest_scale * (1 - 1e-6)


def by_levels(
    align: Callable[..., Tensor],
    map0: Tensor,
    rois: Tensor,
    levels: Tensor | None,
    map1: Tensor | None,
    map2: Tensor | None,
    map3: Tensor | None,
    map4: Tensor | None,
    map5: Tensor | None,
    map6: Tensor | None,
    map7: Tensor | None,
    output_size: Sequence[int],
    spatial_scales: Sequence[float],
    sampling_ratio: int,
    aligned: bool,
    finest_scale: float,
) -> Tensor:
    """Every level takes every box. Those of the others are not finite, and so pool to zeros."""
    rois = rois.detach().to(torch.promote_types(map0.dtype, torch.float32))
    if levels is None:
        area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
        levels = torch.where(area >= 0, 0, -1)
        for level in range(1, len(spatial_scales)):
            levels = levels + (area >= least_area(finest_scale) * 4**level)
    slots, pooled = (map0, map1, map2, map3, map4, map5, map6, map7), []
    for level, (maps, scale) in enumerate(zip(slots, spatial_scales)):
        corners = torch.where((levels == level)[:, None], rois[:, 1:], torch.nan)
        level_rois = torch.cat([rois[:, :1], corners], 1)
        pooled.append(align(maps, level_rois, output_size, scale, sampling_ratio, "avg", aligned))
    return sum(pooled[1:], pooled[0])


backend.register("pyramid_roi_align", partial(by_levels, roi_align.forward))
