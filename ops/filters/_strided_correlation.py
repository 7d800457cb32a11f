"""Computes a strided cost volume with the operator that computes one at every pixel.

Along an axis, output y and displacement i read the second map at start + stride * y + step * i. Let
P = stride / gcd(stride, step). Displacements that are equal modulo P form a phase, and read the
same lattice of pixels, spaced `stride` apart. So each phase is an unstrided correlation of two
subsampled maps, whose radius (the largest displacement) is P times smaller. The phases are stacked
along the batch, so that one call computes them all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    side: int
    outputs: int
    # This is the first output's pixel, which may lie in the padding.
    start: int
    stride: int
    # This is the distance between neighbouring displacements, in pixels.
    step: int


def phases_of(stride: int, step: int, radius: int) -> int:
    return min(stride // math.gcd(stride, step), 2 * radius + 1)


class _Lattice(NamedTuple):
    """An axis of the subsampled maps, which has `margin` points before and after the outputs."""

    # The first map's pixels have shape (points,), and the second map's (phases, points).
    first: Tensor
    second: Tensor
    margin: int
    step: int
    # This holds each displacement's flat index in (phase, displacement within the lattice).
    channels: Tensor
    # This says for each (displacement, output) whether both pixels are inside the maps.
    is_inside: Tensor


def _lattice(axis: Axis, radius: int, lattice_radius: int, device: torch.device) -> _Lattice:
    phases = phases_of(axis.stride, axis.step, radius)
    step = axis.step // math.gcd(axis.stride, axis.step)
    # No point farther from the outputs than this lies in the map.
    farthest = (axis.side + abs(axis.start) + axis.step * phases) // axis.stride + 1
    margin: Any = lattice_radius * step
    # Under the tracer, sizes are tensors, which `sym_min` does not take.
    if not torch.jit.is_tracing():
        margin = torch.sym_min(margin, farthest)
    first = axis.start + axis.stride * (
        torch.arange(axis.outputs + 2 * margin, device=device) - margin
    )
    second = first + axis.step * (torch.arange(phases, device=device)[:, None] - phases // 2)
    displacements = torch.arange(-radius, radius + 1, device=device)
    lattice_shift = (displacements + phases // 2 + phases * lattice_radius) // phases
    phase = displacements + phases // 2 + phases * (lattice_radius - lattice_shift)
    first_pixel = first[margin : margin + axis.outputs]
    second_pixel = first_pixel + axis.step * displacements[:, None]
    is_inside = (
        (first_pixel >= 0)
        & (first_pixel < axis.side)
        & (second_pixel >= 0)
        & (second_pixel < axis.side)
    )
    return _Lattice(
        first, second, margin, step, phase * (2 * lattice_radius + 1) + lattice_shift, is_inside
    )


def _subsampled(maps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Gathers the lattices, as (N, row phase, column phase, C, rows, columns).

    A point outside the map reads the nearest pixel, and the caller masks its costs.
    """
    maps = maps.index_select(2, rows.flatten().clamp(0, maps.shape[2] - 1))
    maps = maps.index_select(3, columns.flatten().clamp(0, maps.shape[3] - 1))
    return maps.view(*maps.shape[:2], *rows.shape, *columns.shape).permute(0, 2, 4, 1, 3, 5)


def strided_costs(
    correlate: Callable[..., Tensor],
    input1: Tensor,
    input2: Tensor,
    radius: int,
    axes: Sequence[Axis],
) -> Tensor:
    """Returns costs (N, 2 radius + 1, 2 radius + 1, Ho, Wo), zero where a pixel is outside."""
    counts = [phases_of(axis.stride, axis.step, radius) for axis in axes]
    lattice_radius = max((radius + phases // 2) // phases for phases in counts)
    down, across = (_lattice(axis, radius, lattice_radius, input1.device) for axis in axes)
    second = _subsampled(input2, down.second, across.second)
    first = _subsampled(input1, down.first[None], across.first[None]).expand_as(second)
    costs = correlate(
        first.flatten(0, 2), second.flatten(0, 2), lattice_radius, (down.step, across.step)
    )
    costs = costs.narrow(2, down.margin, axes[0].outputs).narrow(3, across.margin, axes[1].outputs)
    images, side, outputs = input1.shape[0], 2 * lattice_radius + 1, costs.shape[2:]
    costs = costs.view(images, *counts, side, side, *outputs).transpose(2, 3)
    costs = costs.reshape(images, counts[0] * side, counts[1] * side, *outputs)
    costs = costs.index_select(1, down.channels).index_select(2, across.channels)
    return torch.where(down.is_inside[:, None, :, None] & across.is_inside[:, None], costs, 0)
