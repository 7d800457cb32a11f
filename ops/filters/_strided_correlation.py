"""A cost volume at every few pixels, from the operator that makes one at every pixel.

Along an axis, output y needs the second map at start + stride * y + step * i, for displacements i.
With P = stride / gcd(stride, step), displacements that are equal modulo P all fall on one lattice
of that stride. So each of these phases is a plain correlation of two subsampled maps, with a P-th
of the reach. The phases are stacked along the batch, and take one call.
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
    start: int  # the first output's pixel, which may lie in the padding
    stride: int
    step: int  # of the displacements, in pixels


def phases_of(stride: int, step: int, radius: int) -> int:
    return min(stride // math.gcd(stride, step), 2 * radius + 1)


class _Lattice(NamedTuple):
    """An axis of the subsampled maps, which has `margin` points before and after the outputs."""

    first: Tensor  # (points,): the first map's pixels
    second: Tensor  # (phases, points): the second map's
    margin: int
    step: int
    channels: Tensor  # of each displacement, its place among (phase, displacement in the lattice)
    is_inside: Tensor  # (displacement, output): whether both of its pixels are in the maps


def _lattice(axis: Axis, radius: int, lattice_radius: int, device: torch.device) -> _Lattice:
    phases = phases_of(axis.stride, axis.step, radius)
    step = axis.step // math.gcd(axis.stride, axis.step)
    # No point farther from the outputs than this lies in the map.
    farthest = (axis.side + abs(axis.start) + axis.step * phases) // axis.stride + 1
    margin: Any = lattice_radius * step
    if not torch.jit.is_tracing():  # whose sizes are tensors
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
    """(N, phase, phase, C, rows, columns). A pixel outside reads the nearest, until masked."""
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
    """(N, 2 reach + 1, 2 reach + 1, outputs, outputs), with zeros where a pixel is outside."""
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
