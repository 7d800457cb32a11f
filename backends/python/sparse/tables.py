"""Rulebooks in plain PyTorch, by sorting the sites' linear indices and searching them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry import operators

Ints = Sequence[int]
NO_PAIR, BAD_SITE = -1, -2


def keys_of(indices: Tensor, batch: int, shape: Ints) -> Tensor:
    """Returns each site's key, its linear index in the dense grid, or -1 if it is out of range."""
    keys = indices[:, 0].long()
    is_valid = (keys >= 0) & (keys < batch)
    for axis, size in enumerate(shape, 1):
        column = indices[:, axis].long()
        keys, is_valid = keys * size + column, is_valid & (column >= 0) & (column < size)
    return torch.where(is_valid, keys, -1)


def _reached(
    indices: Tensor, keys: Tensor, out_shape: Ints, geometry: Sequence[Ints], is_transposed: bool
) -> Tensor:
    """Returns (N, K): the key of the output site that each tap joins to each input, or -1."""
    reached, is_valid = indices[:, :1].long(), keys[:, None] >= 0
    for axis, (size, kernel, stride, padding, dilation) in enumerate(zip(out_shape, *geometry), 1):
        x = indices[:, axis].long()
        shifts = torch.arange(kernel, device=x.device) * dilation - padding
        y = x[:, None] * stride + shifts if is_transposed else (x[:, None] - shifts) // stride
        is_inside = (y >= 0) & (y < size)
        if not is_transposed:
            is_inside = is_inside & (y * stride + shifts == x[:, None])
        reached = (reached[:, :, None] * size + y[:, None]).flatten(1)
        is_valid = (is_valid[:, :, None] & is_inside[:, None]).flatten(1)
    return torch.where(is_valid, reached, -1)


def _lowest_rows(keys: Tensor, wanted: Tensor) -> Tensor:
    """Returns the lowest row that has each wanted key, or NO_PAIR."""
    sorted_keys, rows = keys.sort(stable=True, dim=0)
    positions = torch.searchsorted(sorted_keys, wanted.contiguous()).clamp(max=len(keys) - 1)
    return torch.where((sorted_keys[positions] == wanted) & (wanted >= 0), rows[positions], NO_PAIR)


def submanifold_geometry(kernel: Ints, dilation: Ints) -> tuple[Ints, ...]:
    """Returns the transposed geometry that leads from a submanifold output to its inputs."""
    return kernel, [1] * len(kernel), [k // 2 * d for k, d in zip(kernel, dilation)], dilation


def _owners(keys: Tensor) -> Tensor:
    return torch.where(
        keys < 0, torch.arange(len(keys), device=keys.device), _lowest_rows(keys, keys)
    )


def find_neighbours(
    indices: Tensor, batch: int, shape: Ints, kernel: Ints, dilation: Ints
) -> tuple[Tensor, Tensor]:
    keys, rows = keys_of(indices, batch, shape), torch.arange(len(indices), device=indices.device)
    reached = _reached(indices, keys, shape, submanifold_geometry(kernel, dilation), True)
    table = _lowest_rows(keys, reached)
    centre = sum(k // 2 * math.prod(kernel[i + 1 :]) for i, k in enumerate(kernel))
    table[:, centre] = torch.where(keys < 0, BAD_SITE, rows)
    return table.int().contiguous(), _owners(keys).int()


def find_sites(
    indices: Tensor,
    batch: int,
    shape: Ints,
    out_shape: Ints,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    is_transposed: bool,
) -> tuple[Tensor, ...]:
    keys = keys_of(indices, batch, shape)
    if (keys < 0).any():
        operators()["sparse_site_map"].check_values(indices, batch, shape)
    owners = _owners(keys)
    is_repeat = owners != torch.arange(len(keys), device=keys.device)
    keys = torch.where(is_repeat, -1, keys)
    reached = _reached(indices, keys, out_shape, (kernel, stride, padding, dilation), is_transposed)
    pairs = (reached >= 0).nonzero()
    rows, taps = pairs[:, 0], pairs[:, 1]
    out_keys = reached[rows, taps].unique()
    out_rows = torch.searchsorted(out_keys, reached[rows, taps])
    count = math.prod(kernel)
    table = rows.new_full((len(out_keys) * count,), NO_PAIR).scatter(
        0, out_rows * count + taps, rows
    )
    table = table.view(len(out_keys), count)
    columns = []
    for size in reversed(out_shape):
        higher = out_keys // size
        columns.append(out_keys - higher * size)
        out_keys = higher
    out_indices = torch.stack([out_keys, *reversed(columns)], 1)
    return out_indices.int(), table.int(), owners.int(), is_repeat.nonzero()[:, 0].int()


def _reversed(table: Tensor, sources: Tensor) -> Tensor:
    rows, taps = ((table >= 0) & (table < len(sources))).nonzero().unbind(1)
    reverse = table.new_full((len(sources), table.shape[1]), NO_PAIR)
    return reverse.index_put((table[rows, taps].long(), taps), rows.int())


def _order(table: Tensor) -> Tensor:
    keys, bits = table.new_zeros(len(table), dtype=torch.int64), min(table.shape[1], 32)
    # The sort key is a row's mask of taps, read as a Gray code so that adjacent rows differ in few
    # taps. The corners of a 3x3x3 kernel are the rarest taps, so they get the highest bits.
    off_centre = [sum(tap // 3**i % 3 != 1 for i in range(3)) for tap in range(bits)]
    parity = torch.zeros_like(keys, dtype=torch.bool)
    for bit, tap in reversed(list(enumerate(sorted(range(bits), key=off_centre.__getitem__)))):
        parity = parity != (table[:, tap::32] >= 0).any(1)
        keys = keys + parity * 2**bit
    return keys.sort(stable=True, dim=0)[1].int()


backend.register("sparse_neighbour_map", find_neighbours)
backend.register("sparse_site_map", find_sites)
backend.register("sparse_reverse", _reversed)
backend.register("sparse_order", _order)
