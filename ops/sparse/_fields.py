"""Features at points between the sites, and statistics by scene, composed of other operators."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.points._rows import gather_rows
from cvops.ops.segments.reduce import scatter_reduce
from cvops.registry.tensors import widened


def cells_of(points: Tensor, steps: Tensor) -> Tensor:
    """Returns the int32 site at the low corner of each point's cell, whose sides are `steps`.

    The first column of `points` (N, 1 + D) is the batch index, and `steps` is (1 + D,).
    """
    corners = (points[:, 1:] / steps[1:]).floor().int() * steps[1:]
    return torch.cat([points[:, :1].round().int(), corners], 1)


def corner_weights(points: Tensor, cells: Tensor, corners: Tensor, steps: Tensor) -> Tensor:
    """Returns the multilinear weights (N, K) of the sites at `cells` plus each of `corners`."""
    within = (points.detach() - cells)[:, None, 1:]
    return (1 - (within - corners[:, 1:]).abs() / steps[1:]).prod(2)


def interpolate(features: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    """Returns for each row of `table` (N, K) the weighted sum of the rows that it names."""
    rows, weights = widened(features), widened(weights)
    total = gather_rows(rows, table[:, 0]) * weights[:, :1]
    for corner in range(1, table.shape[1]):
        total = total.addcmul(gather_rows(rows, table[:, corner]), weights[:, corner, None])
    return total.to(features.dtype)


def add_weighted(features: Tensor, targets: Tensor, weights: Tensor, count: int) -> Tensor:
    """Adds each row times each of its weights (N, K) into the target (N, K) among `count` rows."""
    terms = (widened(features)[:, None] * weights[:, :, None]).flatten(0, 1)
    return scatter_reduce(terms, targets.flatten(), "sum", count).to(features.dtype)


def standardize(features: Tensor, groups: Tensor, count: int, eps: float) -> Tensor:
    """Gives each channel a mean of 0 and a variance of 1 within each of `count` groups of rows."""
    rows = widened(features)
    centred = rows - gather_rows(scatter_reduce(rows, groups, "mean", count), groups)
    variance = scatter_reduce(centred * centred, groups, "mean", count)
    return (centred * gather_rows((variance + eps).rsqrt(), groups)).to(features.dtype)
