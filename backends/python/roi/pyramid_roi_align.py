from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.roi import roi_align


def least_area(finest_scale: float) -> float:
    """Of level 0, if one lay below. The slack keeps 112 x 112 on its level after rounding."""
    return finest_scale * finest_scale * (1 - 1e-6)


def by_levels(
    align: Callable[..., Tensor], first: Tensor, rois: Tensor, levels: Tensor | None, *rest: Any
) -> Tensor:
    """Every level takes every box. Those of the others are not finite, and so pool to zeros."""
    *others, size, scales, ratio, aligned, finest_scale = rest
    rois = rois.detach().to(torch.promote_types(first.dtype, torch.float32))
    if levels is None:
        area = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
        levels = torch.where(area >= 0, 0, -1)
        for level in range(1, len(scales)):
            levels = levels + (area >= least_area(finest_scale) * 4**level)
    pooled = []
    for level, (maps, scale) in enumerate(zip([first, *others], scales)):
        corners = torch.where((levels == level)[:, None], rois[:, 1:], torch.nan)
        own = torch.cat([rois[:, :1], corners], 1)
        pooled.append(align(maps, own, size, scale, ratio, "avg", aligned))
    return sum(pooled[1:], pooled[0])


backend.register("pyramid_roi_align", partial(by_levels, roi_align.forward))
