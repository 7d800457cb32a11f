"""Deformable aggregation in SparseDrive with a ResNet-50, on six cameras of 256 x 704."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops import deformable_aggregation
from cvops.tools.workloads import Function, Workload

_CAMERAS, _CHANNELS, _GROUPS = 6, 256, 8
_LEVELS = [(64, 176), (32, 88), (16, 44), (8, 22)]


def _arguments(batch: int, queries: int, points: int, spread: float) -> tuple[Tensor, ...]:
    """A query's points lie around one direction. Neighbouring cameras overlap by a tenth."""
    shapes = torch.tensor([_LEVELS] * _CAMERAS)
    areas = shapes.prod(2)
    size = batch, queries, points
    turns = torch.rand(batch, queries, 1) + spread / _CAMERAS * torch.randn(size)
    x = (_CAMERAS * turns[..., None] - torch.arange(_CAMERAS)) % _CAMERAS / 1.1
    y = 0.3 + 0.4 * torch.rand(batch, queries, 1) + spread * torch.randn(size)
    locations = torch.stack([x, y[..., None].expand_as(x)], -1)
    weights = torch.randn(batch, queries, points * areas.numel(), _GROUPS).softmax(2)
    return (
        torch.randn(batch, int(areas.sum()), _CHANNELS).requires_grad_(),
        shapes,
        areas.flatten().cumsum(0).view_as(areas) - areas,
        locations.requires_grad_(),
        weights.view(*size, *areas.shape, _GROUPS).requires_grad_(),
    )


def _grid_sample(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    batch, queries, points = locations.shape[:3]
    is_seen = ((locations > 0) & (locations < 1)).all(-1)
    weights = (weights * is_seen[..., None, None]).permute(4, 0, 3, 5, 1, 2)
    grid = (2 * locations - 1).permute(0, 3, 1, 2, 4).flatten(0, 1)
    maps = value.view(batch * _CAMERAS, -1, _CHANNELS).split([h * w for h, w in _LEVELS], 1)
    total = value.new_zeros(())
    for sides, rows, level_weights in zip(_LEVELS, maps, weights):
        samples = F.grid_sample(rows.mT.unflatten(2, sides), grid, align_corners=False)
        samples = samples.reshape(batch, _CAMERAS, _GROUPS, -1, queries, points)
        total = total + (samples * level_weights[:, :, :, None]).sum((1, 5))
    return total.flatten(1, 2).mT


def _original() -> Function:
    extension = import_module("deformable_aggregation_ext")

    class Aggregate(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            ctx.save_for_backward(*inputs)
            return extension.deformable_aggregation_forward(*inputs)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            value, _, _, locations, weights = inputs = ctx.saved_tensors
            gradients = [torch.zeros_like(each) for each in (value, locations, weights)]
            extension.deformable_aggregation_backward(*inputs, grad.contiguous(), *gradients)
            return gradients[0], None, None, *gradients[1:]

    return lambda value, shapes, starts, locations, weights: Aggregate.apply(
        value.float(), shapes.int(), starts.int(), locations.float(), weights.float()
    )


def _workload(*sizes: Any, quick: bool = False) -> Workload:
    peers = {"grid_sample": lambda: _grid_sample, "deformable_aggregation_ext": _original}
    return Workload(deformable_aggregation, partial(_arguments, *sizes), peers, quick)


WORKLOADS = {
    "aggregation_boxes": _workload(6, 900, 13, 0.04),
    "aggregation_map": _workload(6, 100, 300, 0.15),
    "aggregation_1_sample": _workload(1, 900, 13, 0.04, quick=True),
}
