"""NMS and IoU of proposals that cluster around 300 objects in an 800 x 1344 image."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops import batched_nms, bbox_overlaps, box_iou_rotated, nms, nms_match, nms_rotated, soft_nms
from cvops.tools.workloads import (
    Function,
    Workload,
    edited_neighbours,
    neighbours,
    repeat_one,
    zero_half,
)
from cvops.tools.workloads.core import _peers


def _rotated(count: int) -> Tensor:
    sides = torch.empty(300, 2).uniform_(math.log(24), math.log(300)).exp()
    centres = sides / 2 + torch.rand(300, 2) * (torch.tensor([1344, 800]) - sides)
    objects = torch.cat([centres, sides, torch.rand(300, 1) * math.pi], 1)[
        torch.randint(300, (count,))
    ]
    spread = torch.cat([objects[:, 2:4].repeat(1, 2), torch.ones(count, 1)], 1)
    return objects + torch.randn(count, 5) * 0.1 * spread


def _upright(count: int) -> Tensor:
    centres, sides, _ = _rotated(count).split(2, 1)
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


def _scored(boxes: Callable[[int], Tensor], count: int, threshold: float) -> tuple[Any, ...]:
    return boxes(count), torch.randperm(count) / count, threshold


def _with_classes(count: int) -> tuple[Any, ...]:
    return *_scored(_upright, count, 0)[:2], torch.randint(80, (count,)), {"iou_threshold": 0.5}


def _nms_match_arguments(count: int) -> tuple[Any, ...]:
    return torch.cat([_upright(count), torch.rand(count, 1)], 1), 0.5


def _torchvision(name: str) -> Function:
    import torchvision.ops

    if name == "batched_nms":
        return lambda boxes, scores, classes, nms_cfg: torchvision.ops.batched_nms(
            boxes, scores, classes, **nms_cfg
        )
    return getattr(torchvision.ops, name)


def _workload(
    function: Function,
    arguments: Callable[[], tuple[Any, ...]],
    rival: str = "",
    quick: bool = True,
) -> Workload:
    peers: dict[str, Callable[[], Function]] = {"mmcv": partial(_peers.mmcv, function.__name__)}
    if rival:
        peers["torchvision"] = partial(_torchvision, rival)
    return Workload(function, arguments, peers, quick)


def _at_threshold_0(make: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    return *make()[:2], 0.0


WORKLOADS = {
    "nms": _workload(nms, partial(_scored, _upright, 10_000, 0.7), "nms"),
    "nms_batched": _workload(
        batched_nms, partial(_with_classes, 30_000), "batched_nms", quick=False
    ),
    "nms_rotated": _workload(nms_rotated, partial(_scored, _rotated, 2_000, 0.5)),
    "nms_soft": _workload(soft_nms, partial(_scored, _upright, 2_000, 0.3)),
    "nms_match": _workload(nms_match, partial(_nms_match_arguments, 2_000)),
    "overlaps": _workload(bbox_overlaps, lambda: (_upright(100), _upright(200_000)), "box_iou"),
    "overlaps_rotated": _workload(box_iou_rotated, lambda: (_rotated(100), _rotated(20_000))),
}
for _name, _boxes in ("nms", "boxes"), ("nms_rotated", "dets"), ("nms_soft", "boxes"):
    _make = partial(_at_threshold_0, WORKLOADS[_name].make_arguments)
    WORKLOADS |= neighbours(WORKLOADS, _name, threshold_0=_make)
    WORKLOADS |= edited_neighbours(
        WORKLOADS,
        _name,
        _boxes,
        padded=zero_half,
        duplicated=repeat_one,
        outsized=lambda x: x[::100, 2:4].fill_(1e5),
    )
