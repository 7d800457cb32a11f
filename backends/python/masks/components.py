"""Connected components in plain PyTorch, by a union-find that joins all neighbours at once."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend


def _edges(is_set: Tensor, pixels: Tensor, connectivity: int) -> Tensor:
    """Returns the pairs (2, E) of foreground pixels that touch."""
    every, early, late = slice(None), slice(None, -1), slice(1, None)
    shifts = [((..., every, early), (..., every, late)), ((..., early, every), (..., late, every))]
    if connectivity == 8:
        shifts += [
            ((..., early, early), (..., late, late)),
            ((..., early, late), (..., late, early)),
        ]
    pairs = [torch.stack([pixels[a], pixels[b]])[:, is_set[a] & is_set[b]] for a, b in shifts]
    return torch.cat(pairs, 1)


def forward(masks: Tensor, connectivity: int) -> tuple[Tensor, Tensor]:
    is_set = masks != 0
    pixels = torch.arange(masks.numel(), device=masks.device).view(masks.shape)
    roots, edges = pixels.flatten(), _edges(is_set, pixels, connectivity)
    while edges.numel():
        # Each root hangs itself under its lowest neighbour, so a tree's root is its first pixel.
        low, high = torch.minimum(*edges), torch.maximum(*edges)
        roots = roots.scatter_reduce(0, high, low, "amin")
        while not torch.equal(further := roots[roots], roots):
            roots = further
        edges = roots[edges]
        edges = edges[:, edges[0] != edges[1]]
    sizes = torch.zeros_like(roots).scatter_add(0, roots, is_set.flatten().long())
    numbers = (sizes > 0).view(masks.shape).flatten(-2).cumsum(-1).flatten()
    labels, areas = (torch.where(is_set, x[roots.view(masks.shape)], 0) for x in (numbers, sizes))
    return labels.int().contiguous(), areas.int().contiguous()


backend.register("connected_components", forward)
