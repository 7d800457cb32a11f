"""Launchers of farthest point sampling, on dense and ragged batches."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from cvops.backends.triton import backend
from cvops.backends.triton.core.launch import (
    LazyKernels,
    block_size,
    ceil_div,
    dtype_refusal,
    launch,
)
from cvops.backends.triton.points._clouds import as_coordinates, safe_offsets

kernels = LazyKernels("points._sampling_kernels")


def _rounds(count: int, wanted: int, candidates: int) -> int:
    """Estimates the rounds that a cloud needs, generously, since the host cannot see them end.

    Each round multiplies the picks by a factor that grows with the candidates' share of the cloud,
    until it picks a third of them. Too low an estimate costs only time.
    """
    if count <= candidates:
        return 1
    growing = wanted.bit_length() * (1 + math.sqrt(count / candidates) / 4)
    return min(round(growing + 3 * wanted / candidates), count, wanted)


def _sample(
    points: Tensor,
    picks: Tensor,
    offsets: tuple[Tensor | None, Tensor | None],
    clouds: int,
    count: int,
    wanted: int,
    by_index: bool = False,
) -> Tensor:
    """Fills `picks` while distinct points last. In a ragged batch, the two counts are estimates."""
    points = as_coordinates(points)
    keys = points.new_empty(points.shape[:-1], dtype=torch.int64)
    state, chosen, columns = keys.new_zeros(clouds, 3), *map(torch.empty_like, (keys, points))
    # The candidates' coordinates should stay in the first-level cache.
    candidates = block_size(2**13 // points.shape[-1], 2048, 256)
    shared = points, keys, picks, state, *offsets, count, wanted
    constants: dict[str, Any] = {
        "COLUMNS": points.shape[-1],
        "BY_INDEX": by_index,
        "enable_fp_fusion": False,
    }
    for left in reversed(range(_rounds(count, wanted, candidates))):
        launch(kernels.update, (clouds, min(ceil_div(count, 256), 1024)), *shared, **constants)
        own = chosen, columns, int(left == 0)
        launch(
            kernels.pick,
            (clouds,),
            *shared,
            *own,
            **constants,
            CANDIDATES=candidates,
            num_warps=8,
        )
    return picks


def _dense(points: Tensor, wanted: int) -> Tensor:
    clouds, count, _ = points.shape
    picks = points.new_zeros(clouds, wanted, dtype=torch.int32)
    return _sample(points, picks, (None, None), clouds, count, wanted)


def _ragged(
    points: Tensor, offsets: Tensor, pick_offsets: Tensor, total: int, lowest_index_wins: bool
) -> Tensor:
    picks, clouds = points.new_full((total,), -1, dtype=torch.int32), len(offsets) - 1
    safe = safe_offsets(offsets[1:], len(points)), safe_offsets(pick_offsets[1:], total)
    # The largest cloud is taken to have twice the average size.
    count, wanted = (ceil_div(2 * each, max(clouds, 2)) for each in (len(points), total))
    return _sample(points, picks, safe, clouds, count, wanted, lowest_index_wins)


def _refuse(points: Tensor, *_: Any) -> str | None:
    return dtype_refusal(points)


backend.register("furthest_point_sample", _dense, refuse=_refuse)
backend.register("ragged_furthest_point_sample", _ragged, refuse=_refuse)
