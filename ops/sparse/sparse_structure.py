"""Features at a few sites of a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from cvops.ops.sparse._moving import sparse_to_dense
from cvops.ops.sparse._pairs import Sites

__all__ = ["SparseConvTensor", "scatter_nd"]

Sparse = TypeVar("Sparse", bound="SparseConvTensor")


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of a shape, with `updates` (..., rest) assigned at the leading indices (..., n).

    Example:
        >>> scatter_nd(torch.tensor([[0, 1]]), torch.tensor([5.0]), (2, 2))
        tensor([[0., 5.],
                [0., 0.]])
    """
    places, sizes = indices.reshape(-1, indices.shape[-1]).long(), [int(x) for x in shape]
    values = updates.reshape(places.shape[0], *sizes[places.shape[1] :])
    return updates.new_zeros(sizes).index_put_(places.unbind(1), values)


def successor(x: Sparse, features: Tensor, sites: Sites | None = None) -> Sparse:
    """A tensor of x's class and with its stored pairs. By default it has x's sites."""
    if sites is None:
        result = type(x)(features, x.indices, x.spatial_shape, x.batch_size, x.grid)
        result._recent_pairs = getattr(x, "_recent_pairs", {})
    else:
        result = type(x)(features, sites.indices, list(sites.shape), sites.batch_size, x.grid)
    result.indice_dict = x.indice_dict
    return result


class SparseConvTensor:
    """The input and result of sparse layers. Its arguments are attributes, and may be changed.

    Args:
        features: (N, C).
        indices: (N, 1 + n) int32 or int64: each row's scene, and then its n coordinates.
        spatial_shape: the n sides of a scene's grid.
        batch_size: the number of scenes.
        grid: unused.
    """

    _recent_pairs: dict[Any, Any]  # of submanifold layers on these sites, whatever their keys

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Any = None,
    ) -> None:
        self.features, self.indices = features, indices
        self.spatial_shape, self.batch_size, self.grid = spatial_shape, batch_size, grid
        self.indice_dict: dict[Any, Any] = {}

    @property
    def spatial_size(self) -> int:
        return math.prod(int(side) for side in self.spatial_shape)

    @property
    def sparity(self) -> float:
        """The share of the cells that have a row."""
        return self.indices.shape[0] / self.spatial_size / int(self.batch_size)

    def find_indice_pair(self, key: Any) -> Any:
        return self.indice_dict.get(key)

    def replace_feature(self: Sparse, feature: Tensor) -> Sparse:
        """A new tensor with the same sites and stored pairs."""
        return successor(self, feature)

    def __add__(self: Sparse, other: SparseConvTensor | Tensor) -> Sparse:
        """Row by row."""
        return successor(
            self, self.features + (other if isinstance(other, Tensor) else other.features)
        )

    __radd__ = __add__

    def dense(self, channels_first: bool = True) -> Tensor:
        """(B, C, *spatial_shape) or (B, *spatial_shape, C), with zeros where there is no site."""
        sites = Sites.of(self.indices, self.batch_size, self.spatial_shape)
        return sparse_to_dense(self.features, *sites, bool(channels_first))

    @classmethod
    def from_dense(cls: type[Sparse], x: Tensor) -> Sparse:
        """The cells of (B, *spatial_shape, C) that have a value other than zero."""
        indices = (x != 0).any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices.to(torch.int32), list(x.shape[1:-1]), x.shape[0])
