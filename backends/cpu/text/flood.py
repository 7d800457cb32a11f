from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.native import as_dense, launch
from cvops.backends.cpu import backend


def _flood(labels: Tensor, seeds: Tensor, open: Tensor, *rest: Any) -> Tensor:
    grown = labels.clone(memory_format=torch.contiguous_format)
    vectors = (x if x is None else as_dense(x, torch.float64) for x in rest[:2])
    launch(
        "flood_labels",
        grown,
        seeds.contiguous(),
        open.contiguous(),
        *vectors,
        reach=rest[2],
        rows_first=rest[3],
    )
    return grown


backend.register("flood_labels", _flood)
