"""Mixing a bank of transformed features by scores (Xu et al., "PAConv", 2021)."""

from __future__ import annotations

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.ops.core._arguments import function_form, split_axis
from cvops.ops.points.three_interpolate import three_interpolate
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_tensor
from cvops.registry.tensors import reshaped, widened

__all__ = ["assign_score_withk"]


def assign_score_withk(
    scores: Tensor,
    point_features: Tensor,
    center_features: Tensor,
    knn_idx: Tensor,
    aggregate: Literal["sum", "avg", "max"] = "sum",
) -> Tensor:
    """Mixes M transformed copies of each neighbour's features by predicted scores, as in PAConv.

    For neighbour k of centre i, term m is `scores[i, k, m]` times
    `point_features[knn_idx[i, k], m] - center_features[knn_idx[i, 0], m]`. The first neighbour is
    taken to be the centre itself.

    Args:
        scores: (B, n, K, M), for n centres with K neighbours each.
        point_features: (B, N, M, O), which is read at each neighbour.
        center_features: (B, N, M, O), which is read at the first neighbour.
        knn_idx: (B, n, K) integers. The result is 0 where a neighbour, or the first neighbour of
            its centre, is outside [0, N).
        aggregate: whether to take the "sum", "avg" or "max" of the M terms.

    Returns:
        (B, O, n, K), in the dtype of `point_features`.

    Example:
        >>> bank = torch.tensor([1.0, 4]).view(1, 2, 1, 1)
        >>> assign_score_withk(torch.ones(1, 1, 2, 1), bank, bank, torch.tensor([[[0, 1]]]))
        tensor([[[[0., 3.]]]])
    """
    if aggregate not in ("sum", "avg", "max"):
        raise ValueError(f"aggregate is {aggregate!r}; expected 'sum', 'avg' or 'max'")
    shape = check_tensor("point_features", point_features, FLOAT_DTYPES, "B, N, M, O", *[None] * 4)
    check_tensor("center_features", center_features, FLOAT_DTYPES, "B, N, M, O", *shape)
    batch, count, bank, _ = shape
    sizes = check_tensor("scores", scores, FLOAT_DTYPES, "B, n, K, M", batch, None, None, bank)
    check_tensor("knn_idx", knn_idx, INTEGER_DTYPES, "B, n, K", *sizes[:3])
    neighbours = knn_idx.long()[..., None]
    is_valid = (neighbours >= 0) & (neighbours < count)
    is_valid = is_valid & is_valid[:, :, :1]
    weight = torch.where(is_valid, scores, 0).flatten(1, 2)
    if aggregate == "max":  # the terms must stay apart, so each is a sum of one
        weight = weight.flatten(1)[..., None]

    def mixed(features: Tensor, points: Tensor) -> Tensor:
        # Invalid neighbours read an extra column of zeros.
        table = F.pad(widened(features).flatten(1, 2).transpose(1, 2), (0, 1))
        columns = points * bank + torch.arange(bank, device=points.device)
        indices = torch.where(is_valid, columns, count * bank)
        return three_interpolate(table, indices.reshape(weight.shape), weight)

    sums = mixed(point_features, neighbours) - mixed(center_features, neighbours[:, :, :1])
    if aggregate == "max":
        terms = split_axis(sums, 2, (sizes[1] * sizes[2], bank))
        sums = terms.max(3).values if bank else terms.sum(3)
    elif aggregate == "avg":
        sums = sums / max(bank, 1)
    return reshaped(sums.to(point_features.dtype), (*sums.shape[:2], *sizes[1:3]))


AssignScoreWithK = function_form(assign_score_withk)
