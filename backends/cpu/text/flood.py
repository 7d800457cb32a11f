"""The launcher of `flood_labels`, which is sequential and has no CUDA kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.core.native import as_dense, launch
from cvops.backends.cpu import backend


def _flood(
    labels: Tensor,
    seeds: Tensor,
    open: Tensor,
    embedding: Tensor | None,
    means: Tensor | None,
    reach: float,
    rows_first: bool,
) -> Tensor:
    grown = labels.clone(memory_format=torch.contiguous_format)
    vectors = (x if x is None else as_dense(x, torch.float64) for x in (embedding, means))
    launch(
        "flood_labels",
        grown,
        seeds.contiguous(),
        open.contiguous(),
        *vectors,
        reach=reach,
        rows_first=rows_first,
    )
    return grown


backend.register("flood_labels", _flood)
