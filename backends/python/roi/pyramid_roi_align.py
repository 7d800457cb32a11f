from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.roi import roi_align


def least_area(finest_scale: float) -> float:
    """Returns the area A for which a box of area at least A * 4**k reaches level k.

    A is lowered by a millionth, so that rounding cannot push a box that lies exactly on a
    threshold, such as 112 x 112, to the level below.
    """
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
    """Pools every box on every level, and adds up the results.

    On the levels that a box does not belong to, its corners are set to NaN, so it pools to zeros.
    """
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
