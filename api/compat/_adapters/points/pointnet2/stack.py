"""`pointnet2_stack_cuda`, of OpenPCDet. A batch is its clouds' concatenated rows and their counts.

Its functions write into their last argument, and those for gradients add to it. The sizes that come
first only repeat the tensors' shapes.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import pad

import cvops
from cvops.compat._adapters._shared.gradients import gradients
from cvops.compat._adapters._shared.ragged import padded_with_first_row
from cvops.compat._adapters.points.pointnet2 import extension
from cvops.compat._adapters.points.pointnet2.batch import farthest_point_sampling_wrapper
from cvops.ops.points._rows import gather_rows
from cvops.ops.points.group_points import stacked_rows

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "stack_farthest_point_sampling_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
    "voxel_query_wrapper",
]


def _offsets(counts: Tensor) -> Tensor:
    return pad(counts.cumsum(0), (1, 0))


def stack_farthest_point_sampling_wrapper(
    points: Tensor, scratch: Tensor, counts: Tensor, out: Tensor, pick_counts: Tensor
) -> None:
    offsets = _offsets(counts), _offsets(pick_counts)
    picks = cvops.ragged_furthest_point_sample(points, *offsets, len(out))
    out.copy_(padded_with_first_row(picks, points, *offsets))


def three_nn_wrapper(
    queries: Tensor,
    query_counts: Tensor,
    points: Tensor,
    counts: Tensor,
    squares: Tensor,
    indices: Tensor,
) -> None:
    offsets, query_offsets = _offsets(counts), _offsets(query_counts)
    found, distances = cvops.ragged_knn(points, offsets, 3, queries, query_offsets)
    squares.copy_(distances)
    indices.copy_(padded_with_first_row(found, points, offsets, query_offsets))


def ball_query_wrapper(
    b: int,
    m: int,
    radius: float,
    k: int,
    centres: Tensor,
    centre_counts: Tensor,
    points: Tensor,
    counts: Tensor,
    out: Tensor,
) -> None:
    out.copy_(cvops.ball_query(0.0, radius, k, points, centres, counts, centre_counts))


def voxel_query_wrapper(
    m: int,
    depth: int,
    height: int,
    width: int,
    k: int,
    radius: float,
    z_range: int,
    y_range: int,
    x_range: int,
    centres: Tensor,
    points: Tensor,
    cells: Tensor,
    table: Tensor,
    out: Tensor,
) -> None:
    found = cvops.voxel_query(points, table, centres, cells, radius, (z_range, y_range, x_range), k)
    out.copy_(extension.padded_with_first(found))
    out[:, 0] = found[:, 0]  # A centre with no neighbour is marked by -1 in its first slot.


def group_points_wrapper(
    b: int,
    m: int,
    c: int,
    k: int,
    features: Tensor,
    counts: Tensor,
    indices: Tensor,
    centre_counts: Tensor,
    out: Tensor,
) -> None:
    rows = stacked_rows(indices, counts, centre_counts).flatten()
    out.copy_(gather_rows(features.detach(), rows).view(m, k, c).mT)


def group_points_grad_wrapper(
    b: int,
    m: int,
    c: int,
    n: int,
    k: int,
    grad: Tensor,
    indices: Tensor,
    centre_counts: Tensor,
    counts: Tensor,
    out: Tensor,
) -> None:
    rows = stacked_rows(indices, counts, centre_counts).flatten()
    out.add_(gradients("gather_rows", grad.mT.flatten(0, 1), out, rows)[0])


def three_interpolate_wrapper(
    features: Tensor, indices: Tensor, weight: Tensor, out: Tensor
) -> None:
    """The indices are global, so the batch is one cloud."""
    inputs = features.detach().T, indices, weight.detach()
    out.copy_(cvops.three_interpolate(*(x[None] for x in inputs))[0].T)


def three_interpolate_grad_wrapper(
    grad: Tensor, indices: Tensor, weight: Tensor, out: Tensor
) -> None:
    inputs = grad.T[None], indices[None], weight[None]
    out.add_(extension.three_interpolate_grad(*inputs, len(out))[0].T)
