"""Deformable aggregation over cameras and levels, as in Sparse4D and SparseDrive."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.attention._multi_scale import check_levels, saved
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_divides, check_tensor

_INDEX = (torch.int64, torch.int32)


def _check(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> None:
    batch, _, channels = check_tensor("value", value, FLOAT_DTYPES, "N, S, C", None, None, None)
    cameras, levels, _ = check_tensor(
        "value_spatial_shapes", shapes, _INDEX, "K, L, 2", None, None, 2
    )
    check_tensor("value_level_start_index", starts, _INDEX, "K, L", cameras, levels)
    sizes = batch, None, None, cameras, 2
    places = check_tensor("sampling_locations", locations, FLOAT_DTYPES, "N, Q, P, K, 2", *sizes)
    sizes_of_weights = *places[:4], levels, None
    *_, groups = check_tensor(
        "attention_weights", weights, FLOAT_DTYPES, "N, Q, P, K, L, G", *sizes_of_weights
    )
    check_divides("attention_weights' G", groups, "value's C", channels)


def _check_levels(value: Tensor, shapes: Tensor, starts: Tensor, *_: Tensor) -> None:
    check_levels(value, shapes.flatten(0, 1), starts.flatten())


def _multiply_adds(*, value: Tensor, attention_weights: Tensor) -> int:
    """Counts five for each sample and channel, as if every camera saw every point."""
    return 5 * attention_weights.numel() * (value.shape[2] // attention_weights.shape[5])


_operator = Operator(
    "deformable_aggregation",
    "Tensor value, Tensor value_spatial_shapes, Tensor value_level_start_index, "
    "Tensor sampling_locations, Tensor attention_weights",
    differentiable=("value", "sampling_locations", "attention_weights"),
    check=_check,
    check_values=_check_levels,
    output=lambda *, value, sampling_locations: value.new_empty(
        value.shape[0], sampling_locations.shape[1], value.shape[2]
    ),
    saves=saved,
    multiply_adds=_multiply_adds,
)


def deformable_aggregation(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Sums weighted bilinear samples over the points, cameras and levels of each query.

    Each of Q queries has P points, which are projected into K cameras. Unlike in `ms_deform_attn`,
    all L levels and all G groups of channels share a location, and a camera that does not see a
    point adds nothing for it.

    Args:
        value: (N, S, C), at the S pixels of all cameras and levels. Each level's pixels are in
            row-major order.
        value_spatial_shapes: (K, L, 2) int32 or int64, each level's (H, W).
        value_level_start_index: (K, L) int32 or int64, the index in S of each level's first pixel.
            The levels must cover S exactly once.
        sampling_locations: (N, Q, P, K, 2) as (x, y), where 0 and 1 are an image's outer edges. A
            location adds nothing unless both lie strictly between 0 and 1, so NaN adds nothing. A
            map counts as zero beyond its edges.
        attention_weights: (N, Q, P, K, L, G). Each group is C / G consecutive channels. No softmax
            is applied.

    Returns:
        (N, Q, C) in the dtype of `value`. Coordinates and sums are at least float32.

    Example:
        >>> import torch
        >>> value = torch.tensor([1.0, 3.0, 5.0]).view(1, 3, 1)  # cameras of 1 x 2 and 1 x 1 pixels
        >>> shapes, starts = torch.tensor([[[1, 2]], [[1, 1]]]), torch.tensor([[0], [2]])
        >>> locations = torch.tensor([[0.5, 0.5], [1.2, 0.5]]).view(1, 1, 1, 2, 2)
        >>> deformable_aggregation(value, shapes, starts, locations, torch.ones(1, 1, 1, 2, 1, 1))
        tensor([[[2.]]])
    """
    return _operator(
        value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    )
