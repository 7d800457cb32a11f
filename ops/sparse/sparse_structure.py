"""Features at a few sites of a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import cvops.ops.sparse._exported  # noqa: F401 (declares operators)
from cvops.ops.points._rows import reduce_rows
from cvops.ops.sparse._moving import sparse_to_dense
from cvops.ops.sparse._pairs import Pairs, Sites, is_capturing
from cvops.ops.sparse._tables import check_coordinates
from cvops.ops.voxels.scatter_points import distinct_cells
from cvops.registry.tensors import can_read

__all__ = ["SparseConvTensor", "scatter_nd"]

Sparse = TypeVar("Sparse", bound="SparseConvTensor")


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of a shape, with `updates` (..., rest) added at the leading indices (..., n).

    Example:
        >>> scatter_nd(torch.tensor([[0, 1]]), torch.tensor([5.0]), (2, 2))
        tensor([[0., 5.],
                [0., 0.]])
    """
    places, sizes = indices.reshape(-1, indices.shape[-1]).long(), [int(x) for x in shape]
    values = updates.reshape(places.shape[0], *sizes[places.shape[1] :])
    return updates.new_zeros(sizes).index_put_(places.unbind(1), values, accumulate=True)


def successor(x: Sparse, features: Tensor, sites: Sites | None = None) -> Sparse:
    """A tensor of x's class and with its stored pairs. By default it has x's sites."""
    if sites is None:
        result = type(x)(features, x.indices, x.spatial_shape, x.batch_size, x.grid)
        result._unkeyed_pairs = getattr(x, "_unkeyed_pairs", {})
    else:
        result = type(x)(features, sites.indices, list(sites.shape), sites.batch_size, x.grid)
    result.indice_dict = x.indice_dict
    for name in getattr(x, "_inherited", ()):
        setattr(result, name, getattr(x, name))
    return result


def _add_by_site(x: Sparse, y: SparseConvTensor) -> Sparse:
    sites, others = (Sites.of(each.indices, each.batch_size, each.spatial_shape) for each in (x, y))
    grid, other_grid = (sites.batch_size, sites.shape), (others.batch_size, others.shape)
    if grid != other_grid:
        raise ValueError(
            f"cannot add sparse tensors with batch_size and spatial_shape {grid} and "
            f"{other_grid}; expected the same grid"
        )
    if x.indices is y.indices:
        return successor(x, x.features + y.features)
    if is_capturing(x.indices) or not can_read(x.indices):
        # A graph cannot count new sites only at times, so there they must be the same.
        is_same = (x.indices == y.indices).all()
        return successor(x, torch.where(is_same, x.features + y.features, torch.nan))
    if x.indices.shape == y.indices.shape and (x.indices == y.indices).all():
        return successor(x, x.features + y.features)
    indices = torch.cat([x.indices, y.indices])
    check_coordinates(indices, sites.batch_size, sites.shape)
    union, places, counts = distinct_cells(indices)
    sums = reduce_rows(torch.cat([x.features, y.features]), places, counts, "sum")
    return successor(x, sums, sites._replace(indices=union))


def _mover(device: torch.device, non_blocking: bool, copy: bool) -> Callable[[Any], Any]:
    """Returns a function that moves a tensor, a rulebook, or a dictionary of them to `device`.

    It moves each object once. That saves copies, and on a GPU a layer reuses a rulebook only if
    its input's indices are the very tensor that the rulebook holds.
    """
    moved: dict[int, Any] = {}

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: move(each) for key, each in value.items()}
        if isinstance(value, Pairs) and id(value) not in moved:
            moved[id(value)] = value.moved(move)
        if isinstance(value, Tensor) and id(value) not in moved:
            moved[id(value)] = value.to(device, non_blocking=non_blocking, copy=copy)
        return moved.get(id(value), value)

    return move


class SparseConvTensor:
    """The input and result of sparse layers. Its arguments are attributes, and may be changed.

    Args:
        features: (N, C).
        indices: (N, 1 + n) int32 or int64: each row's scene, and then its n coordinates.
        spatial_shape: the n sides of a scene's grid. It is kept as a list of ints.
        batch_size: the number of scenes.
        grid: mmcv's scratch memory, which cvops does not need.
    """

    _unkeyed_pairs: dict[Any, Pairs]  # of earlier submanifold layers, by kernel and dilation

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Any = None,
    ) -> None:
        self.features, self.indices = features, indices
        self.spatial_shape = [int(side) for side in spatial_shape]
        self.batch_size, self.grid = batch_size, grid
        self.indice_dict: dict[Any, Any] = {}

    def __repr__(self) -> str:
        # It reads no values, so it is short and works on meta and fake tensors.
        parts = [
            f"features={tuple(self.features.shape)}",
            f"spatial_shape={[int(side) for side in self.spatial_shape]}",
            f"batch_size={self.batch_size}",
            f"dtype={self.features.dtype}",
            f"device='{self.features.device}'",
        ]
        if self.features.requires_grad:
            parts.append("requires_grad=True")
        if self.indice_dict:
            parts.append(f"indice_keys={list(self.indice_dict)}")
        return f"{type(self).__name__}({', '.join(parts)})"

    def to(self: Sparse, *args: Any, **kwargs: Any) -> Sparse:
        """Moves the tensor to a device, or converts its features to a dtype, as `Tensor.to` does.

        The indices and the stored rulebooks follow the features to their device and keep their
        integer dtypes, so an inverse layer still finds its partner's rulebook after a move.
        Gradients flow back to the original features.

        Args:
            *args: those of `Tensor.to`: a device, a dtype, both, or a tensor to match.
            **kwargs: those of `Tensor.to`, such as `non_blocking` and `copy`.

        Returns:
            A tensor of the same class. It is `self` if nothing had to change and `copy` is false.

        Example:
            >>> x = SparseConvTensor(torch.ones(1, 4), torch.tensor([[0, 2, 3]]), (8, 8), 1)
            >>> y = x.to("cpu", torch.float16)
            >>> y.features.dtype, y.indices.dtype, x.features.dtype
            (torch.float16, torch.int64, torch.float32)
        """
        features = self.features.to(*args, **kwargs)
        # In every form of Tensor.to, these two are the only positional booleans.
        flags = dict(zip(("non_blocking", "copy"), (x for x in args if isinstance(x, bool))))
        non_blocking, copy = ({**flags, **kwargs}.get(x, False) for x in ("non_blocking", "copy"))
        if self.indices.device == features.device and not copy:
            return self if features is self.features else successor(self, features)
        result, move = successor(self, features), _mover(features.device, non_blocking, copy)
        for name in "indices", "grid", "indice_dict", *getattr(self, "_inherited", ()):
            setattr(result, name, move(getattr(self, name)))
        result._unkeyed_pairs = {}  # a cache that is cheaper to refill than to move
        return result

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
        """Adds a sparse tensor site by site, or a plain tensor to the features.

        If both have the same indices, the sum keeps their rows. Otherwise it has one row for each
        site of either, sorted. Unless they share one tensor of indices, a GPU synchronises.
        """
        if isinstance(other, Tensor):
            return successor(self, self.features + other)
        return _add_by_site(self, other)

    __radd__ = __add__

    def dense(self, channels_first: bool = True) -> Tensor:
        """(B, C, *spatial_shape) or (B, *spatial_shape, C). A cell is the sum of its rows, or 0."""
        sites = Sites.of(self.indices, self.batch_size, self.spatial_shape)
        return sparse_to_dense(self.features, *sites, bool(channels_first))

    @classmethod
    def from_dense(cls: type[Sparse], x: Tensor) -> Sparse:
        """The cells of (B, *spatial_shape, C) that have a value other than zero."""
        indices = (x != 0).any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices.to(torch.int32), list(x.shape[1:-1]), x.shape[0])
