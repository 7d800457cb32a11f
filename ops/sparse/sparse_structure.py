"""The sparse tensor, which holds features at the active sites of a grid."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import cvops.ops.sparse._exported  # noqa: F401 (declares operators)
from cvops.ops.core._arguments import joined
from cvops.ops.points._rows import reduce_rows
from cvops.ops.sparse._moving import sparse_to_dense
from cvops.ops.sparse._pairs import Pairs, Sites, is_capturing
from cvops.ops.sparse._tables import check_coordinates
from cvops.ops.voxels.scatter_points import distinct_cells
from cvops.registry.onnx import is_exporting
from cvops.registry.tensors import can_read

__all__ = ["SparseConvTensor", "scatter_nd"]

Sparse = TypeVar("Sparse", bound="SparseConvTensor")


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Adds values into a tensor of zeros, at the given indices.

    Args:
        indices: (..., n) integers, which index the first n axes of the result.
        updates: `(..., *shape[n:])`. Updates with the same index are summed.
        shape: the shape of the result.

    Returns:
        A tensor of that shape, in the dtype of `updates`.

    Example:
        >>> scatter_nd(torch.tensor([[0, 1]]), torch.tensor([5.0]), (2, 2))
        tensor([[0., 5.],
                [0., 0.]])
    """
    cells, sizes = indices.reshape(-1, indices.shape[-1]).long(), [int(x) for x in shape]
    grid, item = sizes[: cells.shape[1]], sizes[cells.shape[1] :]
    values, axes = updates.reshape(cells.shape[0], *item), cells.unbind(1)
    if not is_exporting():
        return updates.new_zeros(sizes).index_put_(axes, values, accumulate=True)
    # TorchScript's exporter would keep only one of the updates of a repeated index.
    rows = torch.arange(math.prod(grid), device=cells.device).view(grid)[axes]
    rows = rows.view(-1, *[1] * len(item)).expand_as(values)
    return updates.new_zeros(math.prod(grid), *item).scatter_add(0, rows, values).view(sizes)


# The constructors that only store their arguments, and which `successor` may therefore skip.
PLAIN_CONSTRUCTORS: set[Callable[..., None]] = set()
_new = object.__new__


def successor(x: Sparse, features: Tensor, sites: Sites | None = None) -> Sparse:
    """Returns a tensor of x's class with x's stored rulebooks, at x's sites or else at `sites`.

    A network calls this several times a layer, and its host is often its bottleneck.
    """
    kind = type(x)
    if is_dynamo_compiling() or kind.__init__ not in PLAIN_CONSTRUCTORS:
        return _constructed(x, features, sites)
    result = _new(kind)
    result.features = features
    if sites is None:
        shape = x.spatial_shape
        result.indices = x.indices
        result.spatial_shape = shape.copy() if type(shape) is list else [*map(int, shape)]
        result.batch_size = x.batch_size
        result._unkeyed_pairs = x._unkeyed_pairs
    else:
        result.indices = sites.indices
        result.spatial_shape = list(sites.shape)
        result.batch_size = sites.batch_size
    result.grid = x.grid
    result.indice_dict = x.indice_dict
    for name in x._inherited:
        setattr(result, name, getattr(x, name))
    return result


def _constructed(x: Sparse, features: Tensor, sites: Sites | None) -> Sparse:
    """`successor` for a compiled graph, and for a class with its own constructor, as mmcv's is."""
    unkeyed = getattr(x, "_unkeyed_pairs", {}) if sites is None else {}
    indices, batch_size, shape = sites or (x.indices, x.batch_size, x.spatial_shape)
    shape = shape if sites is None else list(shape)
    if getattr(x, "_takes_usual_arguments", True):
        result = type(x)(features, indices, shape, batch_size, x.grid)
    else:
        result = copy.copy(x)
        result.features, result.indices = features, indices
        result.spatial_shape, result.batch_size = [int(side) for side in shape], batch_size
    result.indice_dict, result._unkeyed_pairs = x.indice_dict, unkeyed
    for name in getattr(x, "_inherited", ()):
        setattr(result, name, getattr(x, name))
    return result


def _common_grid(tensors: Sequence[SparseConvTensor]) -> Sites:
    """Returns the first tensor's sites, after checking that all the tensors have its grid."""
    first, *others = (Sites.of(x.indices, x.batch_size, x.spatial_shape) for x in tensors)
    for other in others:
        grid, other_grid = (first.batch_size, first.shape), (other.batch_size, other.shape)
        if grid != other_grid:
            raise ValueError(
                f"cannot add sparse tensors with batch_size and spatial_shape {grid} and "
                f"{other_grid}; expected the same grid"
            )
    return first


def sum_by_site(tensors: Sequence[Sparse]) -> Sparse:
    """Adds tensors on one grid. The sum has one row for each site of any of them, sorted."""
    sites, widths = _common_grid(tensors), [x.features.shape[1] for x in tensors]
    if any(width != widths[0] for width in widths):
        raise ValueError(f"cannot add sparse tensors with {widths} channels; expected as many each")
    indices = torch.cat([x.indices for x in tensors])
    if can_read(indices):
        check_coordinates(indices, sites.batch_size, sites.shape)
    union, row_in_union, counts = distinct_cells(indices)
    sums = reduce_rows(joined([x.features for x in tensors], 0), row_in_union, counts, "sum")
    return successor(tensors[0], sums, sites._replace(indices=union))


def _plainly_share_a_grid(x: SparseConvTensor, y: SparseConvTensor) -> bool:
    """Compares the grids if that needs no conversion from NumPy arrays or tensors."""
    return (
        type(x.spatial_shape) is type(y.spatial_shape) is list
        and type(x.batch_size) is type(y.batch_size) is int
        and x.spatial_shape == y.spatial_shape
        and x.batch_size == y.batch_size
    )


def _add_by_site(x: Sparse, y: Any) -> Sparse:
    # This is a residual connection, which should not pay for the checks.
    if x.indices is y.indices and _plainly_share_a_grid(x, y):
        return successor(x, x.features + y.features)
    _common_grid((x, y))
    if x.indices is y.indices:
        return successor(x, x.features + y.features)
    if is_capturing(x.indices) or not can_read(x.indices):
        # In a traced or captured graph, the number of rows cannot depend on whether the indices are
        # equal. So they must be equal there, and otherwise the sum is NaN.
        is_same = (x.indices == y.indices).all()
        return successor(x, torch.where(is_same, x.features + y.features, torch.nan))
    if x.indices.shape == y.indices.shape and (x.indices == y.indices).all():
        return successor(x, x.features + y.features)
    return sum_by_site([x, y])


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
    """A batch of mostly empty grids, stored as the features and coordinates of its active sites.

    Sparse layers take and return this type. Each argument becomes an attribute of the same name,
    which you may change. `x + y` adds two sparse tensors site by site.

    A layer's result has its input's class. If a subclass has its own constructor, that is called
    with the five arguments below. If it cannot take them, the result starts as a shallow copy.

    Args:
        features: (N, C), one row for each active site.
        indices: (N, 1 + n) int32 or int64: each row's batch index, and then its n coordinates. The
            rows may be in any order, and several may share a site.
        spatial_shape: the n sides of the grid, in the order of the coordinates. It is kept as a
            list of ints.
        batch_size: the number of scenes in the batch.
        grid: mmcv's scratch memory, which is passed on and never used.

    Attributes:
        indice_dict: the rulebooks that earlier layers stored, by their `indice_key`.

    State dict:
        It is not a module, and has none. It can be pickled.

    Example:
        >>> sites = torch.tensor([[0, 0, 1], [0, 1, 2]])  # batch index, y, x
        >>> x = SparseConvTensor(torch.tensor([[5.0], [7]]), sites, (2, 3), batch_size=1)
        >>> x  # doctest: +NORMALIZE_WHITESPACE
        SparseConvTensor(features=(2, 1), spatial_shape=[2, 3], batch_size=1,
                         dtype=torch.float32, device='cpu')
        >>> x.dense()
        tensor([[[[0., 5., 0.],
                  [0., 0., 7.]]]])
    """

    # The rulebooks of earlier submanifold layers, by kernel and dilation. It is replaced and never
    # edited, so tensors can share it.
    _unkeyed_pairs: dict[Any, Pairs] = {}  # noqa: RUF012
    _inherited: tuple[str, ...] = ()  # further attributes that pass to a layer's result
    _takes_usual_arguments = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        usual = "self", "features", "indices", "spatial_shape", "batch_size", "grid"
        try:
            inspect.signature(cls.__init__).bind(*usual)
            cls._takes_usual_arguments = True
        except TypeError:
            cls._takes_usual_arguments = False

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
        for name in "indices", "grid", "indice_dict", *self._inherited:
            setattr(result, name, move(getattr(self, name)))
        result._unkeyed_pairs = {}  # a cache that is cheaper to refill than to move
        return result

    @property
    def spatial_size(self) -> int:
        """The number of cells in one scene's grid."""
        return math.prod(int(side) for side in self.spatial_shape)

    @property
    def sparity(self) -> float:
        """The number of rows divided by the number of cells in the batch (mmcv's spelling)."""
        return self.indices.shape[0] / self.spatial_size / int(self.batch_size)

    def find_indice_pair(self, key: Any) -> Any:
        """Returns the rulebook stored under an `indice_key`, or None."""
        return self.indice_dict.get(key)

    def replace_feature(self: Sparse, feature: Tensor) -> Sparse:
        """Returns a tensor with the features (N, any C), and the same sites and rulebooks."""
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
        """Returns the whole grid as a plain tensor, with zeros in the empty cells.

        Args:
            channels_first: whether the channels come before the spatial axes.

        Returns:
            `(B, C, *spatial_shape)`, or else `(B, *spatial_shape, C)`. Rows that share a site are
            summed.
        """
        sites = Sites.of(self.indices, self.batch_size, self.spatial_shape)
        return sparse_to_dense(self.features, *sites, bool(channels_first))

    @classmethod
    def from_dense(cls: type[Sparse], x: Tensor) -> Sparse:
        """Makes a sparse tensor of the cells of `(B, *spatial_shape, C)` that are not all zeros."""
        indices = (x != 0).any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices.to(torch.int32), list(x.shape[1:-1]), x.shape[0])


PLAIN_CONSTRUCTORS.add(SparseConvTensor.__init__)
