"""The searches of Point Transformer on ScanNet, Voxel R-CNN on KITTI, and GraspNet."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops.compat import is_stand_in
from cvops.tools.workloads import Function, Workload, neighbours
from cvops.tools.workloads.points._scenes import room, rooms, street

# Pointcept crops a scene to 100,000 points, and gives each GPU three.
_SCENES = 100_000, 61_000, 83_000


def _rival(package: str, call: Callable[..., Any]) -> Function:
    module = importlib.import_module(package)
    if is_stand_in(module):
        raise ImportError(f"{package} is not installed")
    return partial(call, module)


def _rivals(**calls: Callable[..., Any]) -> dict[str, Callable[[], Function]]:
    return {package: partial(_rival, package, call) for package, call in calls.items()}


def _batch(offsets: Tensor) -> Tensor:
    return torch.repeat_interleave(offsets.diff().long())


_KNN_RIVALS = _rivals(
    pointops=lambda ops, x, offsets, k: ops.knn_query(k, x, offsets[1:]),
    torch_cluster=lambda ops, x, offsets, k: ops.knn(x, x, k, *[_batch(offsets)] * 2),
)
_BALL_RIVALS = _rivals(
    pointops=lambda ops, x, offsets, radius, k: ops.ball_query(k, radius, 0, x, offsets[1:]),
    torch_cluster=lambda ops, x, offsets, radius, k: ops.radius(
        x, x, radius, *[_batch(offsets)] * 2, k
    ),
)
_SAMPLING_RIVALS = _rivals(
    pointops=lambda ops, x, offsets, picks, _: ops.farthest_point_sampling(
        x, offsets[1:], picks[1:]
    ),
    torch_cluster=lambda ops, x, offsets, *_: ops.fps(x, _batch(offsets), 0.25, False),
)


def _offsets(sizes: Sequence[int]) -> Tensor:
    return torch.tensor([0, *accumulate(sizes)], dtype=torch.int32)


def _clouds(sizes: Sequence[int], *options: Any) -> tuple[Any, ...]:
    return torch.cat([room(size) for size in sizes]), _offsets(sizes), *options


def _sampling(sizes: Sequence[int]) -> tuple[Any, ...]:
    picks = [size // 4 for size in sizes]
    return _clouds(sizes, _offsets(picks), sum(picks))


def _stage(number: int) -> list[int]:
    """Each stage of Point Transformer keeps a quarter of the points."""
    return [size // 4**number for size in _SCENES]


def _voxels(scenes: int, boxes: int) -> tuple[Any, ...]:
    """Each box asks at 216 places, in a grid of voxels at a quarter of the input's resolution."""
    size, origin = torch.tensor([0.2, 0.2, 0.4]), torch.tensor([0, -40, -3])
    table = torch.full((scenes, 11, 400, 352), -1, dtype=torch.int32)
    queries, cells = [], []
    for scene in range(scenes):
        points = street(40_000)
        points = points[(points[:, 0] > 0) & (points[:, 2] < 1)]
        x, y, z = ((points - origin) / size).long().unbind(1)
        table[scene, z, y, x] = 0
        spread = (torch.rand(boxes, 216, 3) - 0.5) * torch.tensor([3.9, 1.6, 1.6])
        queries.append((points[:boxes, None] + spread).flatten(0, 1))
        cell = ((queries[-1] - origin) / size).floor().int().flip(1)
        cells.append(torch.nn.functional.pad(cell, (1, 0), value=scene))
    occupied = (table == 0).nonzero()
    table[table == 0] = torch.arange(len(occupied), dtype=torch.int32)
    centres = (occupied[:, 1:].flip(1) + 0.5) * size + origin
    return centres, table, torch.cat(queries), torch.cat(cells), 0.8, (4, 4, 4), 16


def _cylinders(scenes: int, count: int) -> tuple[Any, ...]:
    points = rooms(scenes, count) / 10  # about the size of a table
    rotations = torch.linalg.qr(torch.randn(scenes, 1024, 3, 3)).Q.contiguous()
    return points, points[:, :1024].clone(), rotations, 0.05, -0.02, 0.04, 64


_knn = partial(Workload, cvops.ragged_knn, peers=_KNN_RIVALS)
_ball = partial(Workload, cvops.ragged_ball_query, peers=_BALL_RIVALS)
_fps = partial(Workload, cvops.ragged_furthest_point_sample, peers=_SAMPLING_RIVALS)

WORKLOADS = {
    "ragged_knn_scannet": _knn(partial(_clouds, _SCENES, 16)),
    "ragged_knn_small": _knn(partial(_clouds, _stage(2), 16), quick=True),
    "ragged_ball_scannet": _ball(partial(_clouds, _SCENES, 0.1, 32)),
    "ragged_ball_small": _ball(partial(_clouds, _stage(2), 0.4, 32), quick=True),
    "ragged_fps_scannet": _fps(partial(_sampling, _SCENES)),
    "ragged_fps_small": _fps(partial(_sampling, _stage(2)), quick=True),
    "voxel_query_kitti": Workload(cvops.voxel_query, partial(_voxels, 2, 128), {}, True),
    "cylinder_graspnet": Workload(cvops.cylinder_query, partial(_cylinders, 2, 20_000), {}, True),
}
_SAME_TOTAL = {"many": [244] * 1000, "lopsided": [200_000, *[0, 88] * 500]}
for _name, _options in ("ragged_knn_scannet", (16,)), ("ragged_ball_scannet", (0.1, 32)):
    _makers = {x: partial(_clouds, sizes, *_options) for x, sizes in _SAME_TOTAL.items()}
    WORKLOADS |= neighbours(WORKLOADS, _name, **_makers)
