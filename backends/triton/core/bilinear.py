"""Bilinear sampling with zero padding, and its derivatives, on channels-last maps.

A tile has a row for each sample and a column for each channel. `maps` points to those channels in
the first pixel, and pixels are `STRIDE` elements apart. A `cell` locates the samples, as a tuple of

    top, left        the pixel above and left of a sample, which may be off the map
    frac_y, frac_x   the sample's distance from that pixel, from 0 to 1
    inside           whether the sample counts at all
    height, width    the sides of the map
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def corner(maps: tl.tensor, cell: tl.tuple, CORNER: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    """Returns a corner's address, whether it is on the map, and its weight."""
    top, left, frac_y, frac_x, inside, height, width = cell
    row, column = top + CORNER // 2, left + CORNER % 2
    exists = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    weight = (frac_y if CORNER // 2 else 1 - frac_y) * (frac_x if CORNER % 2 else 1 - frac_x)
    first_of_row = maps + (row * width + left).to(tl.int64) * STRIDE
    return first_of_row + CORNER % 2 * STRIDE, exists, weight


@triton.jit
def add_samples(
    total: tl.tensor,
    maps: tl.tensor,
    cell: tl.tuple,
    factor: tl.tensor,
    is_channel: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns `total` plus `factor` times the samples."""
    for index in tl.static_range(4):
        address, exists, weight = corner(maps, cell, index, STRIDE)
        pixel = tl.load(address, exists & is_channel, 0).to(tl.float32)
        total = tl.fma(pixel, tl.broadcast_to(weight * factor, total.shape), total)
    return total


@triton.jit
def scatter(
    grad: tl.tensor,
    grad_maps: tl.tensor,
    cell: tl.tuple,
    is_channel: tl.tensor,
    STRIDE: tl.constexpr,
) -> None:
    """Adds the samples' gradient to that of their corners."""
    for index in tl.static_range(4):
        address, exists, weight = corner(grad_maps, cell, index, STRIDE)
        tl.atomic_add(address, grad * weight, exists & is_channel, sem="relaxed")


@triton.jit
def _dot(
    grad: tl.tensor,
    maps: tl.tensor,
    cell: tl.tuple,
    is_channel: tl.tensor,
    CORNER: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    address, exists, _ = corner(maps, cell, CORNER, STRIDE)
    return tl.sum(grad * tl.load(address, exists & is_channel, 0).to(tl.float32), 1, keep_dims=True)


@triton.jit
def add_slopes(
    totals: tl.tuple,
    grad: tl.tensor,
    maps: tl.tensor,
    cell: tl.tuple,
    is_channel: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """Adds to `totals` the inner product of `grad` and a sample, and its slopes in y and in x.

    That product is the bilinear interpolation of the products with the four corners.
    """
    top_left = _dot(grad, maps, cell, is_channel, 0, STRIDE)
    top_right = _dot(grad, maps, cell, is_channel, 1, STRIDE)
    bottom_left = _dot(grad, maps, cell, is_channel, 2, STRIDE)
    bottom_right = _dot(grad, maps, cell, is_channel, 3, STRIDE)
    frac_y, frac_x, inside = cell[2], cell[3], cell[4]
    top = (1 - frac_x) * top_left + frac_x * top_right
    bottom = (1 - frac_x) * bottom_left + frac_x * bottom_right
    slope_x = (1 - frac_y) * (top_right - top_left) + frac_y * (bottom_right - bottom_left)
    return (
        totals[0] + tl.where(inside, (1 - frac_y) * top + frac_y * bottom, 0),
        totals[1] + tl.where(inside, bottom - top, 0),
        totals[2] + tl.where(inside, slope_x, 0),
    )
