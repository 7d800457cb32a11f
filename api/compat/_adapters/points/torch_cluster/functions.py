"""The functions of `torch_cluster`. A `batch` is a sorted vector with each row's cloud."""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

import cvops
from cvops.compat._adapters._shared.ragged import padded_with_first_row
from cvops.compat._events import missing_kernel, notify

__all__ = [
    "__version__",
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "neighbor_sampler",
    "radius",
    "radius_graph",
    "random_walk",
]
__version__ = "1.6.3"

_FIRST_SLOTS = 65  # A radius search starts with at most so many, however high its limit.


def _lacking(name: str, /, *_: Any, **__: Any) -> NoReturn:
    notify("lacking", "torch_cluster", f"torch_cluster.{name}")
    raise missing_kernel(f"torch_cluster.{name}")


# These work on graphs. torch_geometric imports them as soon as it finds the package.
graclus_cluster = partial(_lacking, "graclus_cluster")
neighbor_sampler = partial(_lacking, "neighbor_sampler")
random_walk = partial(_lacking, "random_walk")


def _rows(points: Tensor) -> Tensor:
    return points[:, None] if points.dim() == 1 else points.flatten(1)


def _count_clouds(batch_size: int | None, *batches: Tensor | None) -> int:
    if batch_size is not None:
        return batch_size
    return max((int(x.max()) + 1 for x in batches if x is not None and len(x)), default=1)


def _offsets(name: str, batch: Tensor | None, points: Tensor, clouds: int) -> Tensor:
    """Without a `batch`, all rows are in the first cloud."""
    numbers = torch.arange(clouds + 1, device=points.device)
    if batch is None:
        return numbers.clamp_(max=1) * len(points)
    if batch.shape != (len(points),):
        raise ValueError(f"{name} has shape {tuple(batch.shape)}; expected ({len(points)},)")
    if (batch[1:] < batch[:-1]).any():
        raise ValueError(f"{name} is not sorted")
    return torch.bucketize(numbers, batch.contiguous())


def _both_offsets(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Tensor, Tensor]:
    is_shared = batch_x is batch_y and len(x) == len(y)
    clouds = _count_clouds(batch_size, batch_x, None if is_shared else batch_y)
    if clouds == 1:
        batch_x = batch_y = None
    elif batch_x is None or batch_y is None:
        raise ValueError(f"there are {clouds} clouds; expected both batch_x and batch_y")
    offsets = _offsets("batch_x", batch_x, x, clouds)
    return offsets, offsets if is_shared else _offsets("batch_y", batch_y, y, clouds)


def _no_edges(x: Tensor) -> Tensor:
    return x.new_empty(2, 0, dtype=torch.int64)


def _edges(neighbours: Tensor, is_kept: Tensor) -> Tensor:
    """Returns (2, E): each kept slot's query, above its neighbour."""
    queries, slots = is_kept.nonzero(as_tuple=True)
    return torch.stack([queries, neighbours[queries, slots].long()])


def _directed(edges: Tensor, flow: str) -> Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"flow is {flow!r}; expected 'source_to_target' or 'target_to_source'")
    return edges.flip(0) if flow == "source_to_target" else edges


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """torch_geometric passes `batch_size` only if this docstring has that word."""
    if x.numel() == 0 or y.numel() == 0 or k == 0:
        return _no_edges(x)
    x, y = _rows(x.detach()), _rows(y.detach())
    if cosine:  # Among unit vectors, the nearest are those at the least angle.
        x, y = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (x, y))
        x, y = (each / each.norm(dim=1, keepdim=True) for each in (x, y))
    offsets, query_offsets = _both_offsets(x, y, batch_x, batch_y, batch_size)
    neighbours, _ = cvops.ragged_knn(x, offsets, min(k, len(x)), y, query_offsets)
    return _edges(neighbours, neighbours >= 0)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    edges = knn(x, x, k if loop else k + 1, batch, batch, cosine, num_workers, batch_size)
    return _directed(edges if loop else edges[:, edges[0] != edges[1]], flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """Of too many neighbours it keeps the lowest indices, as the original does on CUDA."""
    if x.numel() == 0 or y.numel() == 0 or r == 0 or max_num_neighbors == 0:
        return _no_edges(x)
    x, y = _rows(x), _rows(y)
    offsets, query_offsets = _both_offsets(x, y, batch_x, batch_y, batch_size)
    # Programs pass a huge limit to mean none, so slots are added only while some query fills them.
    most = min(max_num_neighbors + ignore_same_index, len(x))
    slots = min(most, _FIRST_SLOTS)
    while True:
        neighbours = cvops.ragged_ball_query(x, offsets, abs(float(r)), slots, y, query_offsets)
        if slots == most or (neighbours[:, -1] < 0).all():
            break
        slots = min(most, 4 * slots)
    is_kept = neighbours >= 0
    if ignore_same_index:
        is_other = neighbours != torch.arange(len(y), device=y.device)[:, None]
        is_kept &= is_other
        # The extra slot is needed only by a query that has found itself.
        is_kept[:, max_num_neighbors:] &= ~is_other.all(1, keepdim=True)
    return _edges(neighbours, is_kept)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    edges = radius(x, x, r, batch, batch, max_num_neighbors, num_workers, batch_size, not loop)
    return _directed(edges, flow)


def nearest(
    x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """A point that is not finite gets the first row of its cloud."""
    x, y, clouds = _rows(x), _rows(y), _count_clouds(None, batch_x, batch_y)
    query_offsets = _offsets("batch_x", batch_x, x, clouds)
    offsets = _offsets("batch_y", batch_y, y, clouds)
    if not torch.equal(query_offsets.diff() > 0, offsets.diff() > 0):
        raise ValueError("batch_x and batch_y have different clouds; expected the same ones")
    found, _ = cvops.ragged_knn(y, offsets, 1, x, query_offsets)
    return padded_with_first_row(found[:, 0].long(), y, offsets, query_offsets)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """The lowest index wins a tie, as in the original on the CPU."""
    points, skipped = _rows(src.detach()), 0
    if ptr is None:
        offsets = _offsets("batch", batch, points, _count_clouds(batch_size, batch))
    else:
        skipped = int(ptr[0])
        points = points[skipped : int(ptr[-1])]
        offsets = torch.as_tensor(ptr, device=src.device) - skipped
    if not isinstance(ratio, Tensor):
        ratio = src.new_tensor(0.5 if ratio is None else ratio)
    # The product's rounding decides how many points are picked, and it differs between devices.
    is_wide = src.is_cuda and ratio.dtype == torch.float64
    sizes = offsets.diff()
    counts = (sizes.to(torch.float64 if is_wide else torch.float32) * ratio).ceil().long()
    sample_offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    order = torch.arange(len(points), device=src.device)
    if random_start:  # Sampling starts at a cloud's first row, so that changes places with another.
        firsts, sizes = offsets[:-1][sizes > 0], sizes[sizes > 0]
        starts = firsts + (torch.rand(len(sizes), device=src.device) * sizes).long() % sizes
        order[firsts], order[starts] = starts, firsts
        points = points[order]
    picks = cvops.ragged_furthest_point_sample(points, offsets, sample_offsets, None, True)
    return order[padded_with_first_row(picks.long(), points, offsets, sample_offsets)] + skipped


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """Numbers the cells with the first axis fastest. It does not clip points to the grid."""
    pos, size = _rows(pos), size.flatten()
    if len(size) != pos.shape[1]:
        raise ValueError(f"size has {len(size)} entries; expected {pos.shape[1]}, as pos has")
    low = pos.amin(0) if start is None else start.flatten()
    high = pos.amax(0) if end is None else end.flatten()
    sides = ((high - low) / size).long() + 1
    strides = torch.cat([sides.new_ones(1), sides[:-1].cumprod(0)])
    return (((pos - low) / size).long() * strides).sum(1)
