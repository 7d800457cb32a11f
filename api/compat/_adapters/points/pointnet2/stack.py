"""`pointnet2_stack_cuda`, of OpenPCDet. A batch is its clouds' concatenated rows and their counts.

Its functions write into their last argument, and those for gradients add to it. The sizes that come
first only repeat the tensors' shapes.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

import cvops
from cvops.compat._adapters._shared.gradients import gradients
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


def _first_rows(points: Tensor, counts: Tensor, result_counts: Tensor, results: int) -> Tensor:
    """Returns the first row of each result's cloud, which the originals put in an empty slot.

    An empty cloud at the end of the batch has no such row, so it gets the last one that exists.
    """
    starts = _offsets(counts)[:-1].clamp(max=max(len(points) - 1, 0))
    return starts.repeat_interleave(result_counts, output_size=results)


def stack_farthest_point_sampling_wrapper(
    points: Tensor, scratch: Tensor, counts: Tensor, out: Tensor, pick_counts: Tensor
) -> None:
    offsets = _offsets(counts), _offsets(pick_counts)
    picks = cvops.ragged_furthest_point_sample(points, *offsets, len(out))
    out.copy_(torch.where(picks < 0, _first_rows(points, counts, pick_counts, len(out)), picks))


def three_nn_wrapper(
    queries: Tensor,
    query_counts: Tensor,
    points: Tensor,
    counts: Tensor,
    squares: Tensor,
    indices: Tensor,
) -> None:
    found, distances = cvops.ragged_knn(
        points.detach(), _offsets(counts), 3, queries.detach(), _offsets(query_counts)
    )
    spare = _first_rows(points, counts, query_counts, len(queries))[:, None]
    squares.copy_(distances)
    indices.copy_(torch.where(found < 0, spare, found))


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
