"""Bird's-eye pooling in BEVDet with a ResNet-50: six cameras of 256 x 704, and 128 x 128 cells."""

from __future__ import annotations

import math
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from cvops import bev_pool
from cvops.tools.workloads import Function, Workload, edited_neighbours

_CAMERAS, _DEPTHS, _HEIGHT, _WIDTH, _CHANNELS = 6, 59, 16, 44, 64
_SIDE, _CELL_METRES, _FOCAL_PIXELS = 128, 0.8, 35


def _arguments(batch: int) -> tuple[Any, ...]:
    """Lifts each pixel to 1 to 59 m, and lists the points in the grid by cell, as BEVDet does."""
    size = batch, _CAMERAS, _DEPTHS, _HEIGHT, _WIDTH
    ahead = torch.arange(1.0, _DEPTHS + 1)[:, None, None]
    right = ahead * (torch.arange(_WIDTH) - _WIDTH / 2) / _FOCAL_PIXELS
    up = 1.5 - ahead * (torch.arange(_HEIGHT)[:, None] - 5) / _FOCAL_PIXELS
    turns = torch.arange(_CAMERAS) / _CAMERAS + 0.1 * torch.rand(batch, 1)
    heading = 2 * math.pi * turns[..., None, None, None]
    x = ((ahead * heading.cos() + right * heading.sin()) / _CELL_METRES + _SIDE / 2).floor()
    y = ((ahead * heading.sin() - right * heading.cos()) / _CELL_METRES + _SIDE / 2).floor()
    is_inside = (x >= 0) & (x < _SIDE) & (y >= 0) & (y < _SIDE) & (up > -5) & (up < 3)
    cells = (torch.arange(batch).view(-1, 1, 1, 1, 1) * _SIDE + y) * _SIDE + x
    cells, order = cells.expand(size)[is_inside].int().sort()
    scores = is_inside.flatten().nonzero()[:, 0][order].int()
    pixels = scores // (_DEPTHS * _HEIGHT * _WIDTH) * _HEIGHT * _WIDTH + scores % (_HEIGHT * _WIDTH)
    features = torch.randn(batch, _CAMERAS, _HEIGHT, _WIDTH, _CHANNELS).requires_grad_()
    depth = torch.randn(size).softmax(2).requires_grad_()
    return features, depth, pixels, scores, cells, batch * _SIDE**2


def _index_add(
    features: Tensor, depth: Tensor, pixels: Tensor, scores: Tensor, cells: Tensor, num_cells: int
) -> Tensor:
    products = features.flatten(0, -2).index_select(0, pixels)
    products = products * depth.flatten().index_select(0, scores)[:, None]
    return products.new_zeros(num_cells, _CHANNELS).index_add(0, cells, products)


def _runs(sorted_keys: Tensor) -> tuple[Tensor, Tensor]:
    lengths = sorted_keys.unique_consecutive(return_counts=True)[1].int()
    return lengths, lengths.cumsum(0, dtype=torch.int32) - lengths


def _original() -> Function:
    """BEVDet's extension. It needs the runs of equal cells, which are found once and not timed.

    Its backward pass needs the points sorted by pixel, which BEVDet does in every step.
    """
    extension = import_module("bev_pool_v2_ext")

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, features: Tensor, depth: Tensor, *rest: Any) -> Tensor:
            pixels, scores, cells, num_cells, lengths, starts = rest
            output = features.new_zeros(1, 1, 1, num_cells, _CHANNELS)
            indices = scores, pixels, cells
            extension.bev_pool_v2_forward(depth, features, output, *indices, lengths, starts)
            ctx.save_for_backward(depth, features, *indices)
            return output

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            depth, features, scores, pixels, cells = ctx.saved_tensors
            pixels, order = pixels.sort()
            grad_depth, grad_features = torch.zeros_like(depth), torch.zeros_like(features)
            inputs = depth, features, scores[order], pixels, cells[order], *_runs(pixels)
            extension.bev_pool_v2_backward(grad.contiguous(), grad_depth, grad_features, *inputs)
            return grad_features, grad_depth, *[None] * 6

    runs: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def pool(
        features: Tensor, depth: Tensor, pixels: Tensor, scores: Tensor, cells: Tensor, count: int
    ) -> Tensor:
        if cells not in runs:
            runs[cells] = _runs(cells)
        indices = pixels, scores, cells, count, *runs[cells]
        return Pool.apply(features.float(), depth.float(), *indices).view(count, _CHANNELS)

    return pool


_PEERS = {"index_add": lambda: _index_add, "bev_pool_v2_ext": _original}

WORKLOADS = {
    "bev_pool": Workload(bev_pool, partial(_arguments, 8), _PEERS),
    "bev_pool_1_sample": Workload(bev_pool, partial(_arguments, 1), _PEERS, quick=True),
}
WORKLOADS |= edited_neighbours(
    WORKLOADS,
    "bev_pool",
    "cell_indices",
    shuffled=lambda cells: cells.copy_(cells[torch.randperm(len(cells))]),
    crowded=lambda cells: cells[::2].zero_(),
)
