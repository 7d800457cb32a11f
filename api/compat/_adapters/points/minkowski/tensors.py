"""`SparseTensor` and `TensorField`: features, with a key to their coordinates in a manager."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cached_property, partialmethod
from typing import Any, TypeVar

import torch

from cvops.compat._adapters.points.minkowski.manager import (
    CoordinateManager,
    Distinct,
    Key,
    rows_at,
    steps_on,
)
from cvops.compat._adapters.points.minkowski.options import (
    SparseTensorOperationMode,
    SparseTensorQuantizationMode,
    require,
)
from cvops.ops.points._rows import gather_rows
from cvops.ops.segments.reduce import scatter_reduce
from cvops.ops.sparse._fields import add_weighted, interpolate

__all__ = [
    "SparseTensor",
    "TensorField",
    "clear_global_coordinate_manager",
    "global_coordinate_manager",
    "set_global_coordinate_manager",
    "set_sparse_tensor_operation_mode",
    "sparse_tensor_operation_mode",
]

Mode = SparseTensorQuantizationMode
Values = torch.Tensor  # In this module, `Tensor` is the original's base class.
Self = TypeVar("Self", bound="Tensor")
Binary = Callable[[Any, Any], Any]

_REDUCTIONS = {Mode.UNWEIGHTED_AVERAGE: "mean", Mode.UNWEIGHTED_SUM: "sum", Mode.MAX_POOL: "max"}
_operation_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_global_manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    global _operation_mode
    _operation_mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _operation_mode


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _global_manager
    _global_manager = coordinate_manager


def global_coordinate_manager() -> CoordinateManager | None:
    return _global_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def _default_manager(axes: int) -> CoordinateManager:
    if _operation_mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(axes)
    set_global_coordinate_manager(manager := _global_manager or CoordinateManager(axes))
    return manager


def _quantized(features: Values, found: Distinct, mode: Mode) -> Values:
    """Returns one row for each cell. A subsample keeps the first of a cell's rows."""
    count = found.first_rows.shape[0]
    if count == features.shape[0] and not features.is_cpu:
        return features  # The original copies distinct rows only on the CPU.
    if count == features.shape[0] or mode is Mode.RANDOM_SUBSAMPLE:
        return features.index_select(0, found.first_rows)
    require(mode in _REDUCTIONS, f"some coordinates repeat, which {mode} cannot merge")
    return scatter_reduce(features, found.cell_of_row, _REDUCTIONS[mode], count)


class Tensor:
    """What the two kinds of tensor share."""

    _F: Values
    _manager: CoordinateManager
    coordinate_key: Key
    _C: Values | None = None
    quantization_mode = Mode.RANDOM_SUBSAMPLE

    def _set_up(
        self, features: Values, coordinates: Values | None, key: Any, manager: Any, device: Any
    ) -> Values | None:
        """Keeps the features and the manager, and returns the coordinates on their device."""
        if not (isinstance(features, Values) and features.dim() == 2):
            got = tuple(features.shape) if isinstance(features, Values) else type(features).__name__
            require(False, f"features is {got}; expected a tensor (N, C)")
        self._F = features if device is None else features.to(device)
        if coordinates is None:
            require(
                isinstance(key, Key) and isinstance(manager, CoordinateManager),
                "expected coordinates, or else a coordinate map key and a coordinate_manager",
            )
            manager.sites(key)
            self._manager, self.coordinate_key = manager, key
            return None
        require(key is None, "got both coordinates and a coordinate map key; expected one")
        require(isinstance(coordinates, Values), "coordinates is no tensor; expected one")
        coordinates = coordinates if device is None else coordinates.to(device)
        shape, rows = tuple(coordinates.shape), len(features)
        require(shape[:-1] == (rows,), f"coordinates is {shape}; expected (N={rows}, 1 + D)")
        require(
            coordinates.device == self.device,
            f"coordinates is on {coordinates.device}; expected the features' {self.device}",
        )
        self._manager = manager or _default_manager(shape[1] - 1)
        return coordinates

    @classmethod
    def _on(cls: type[Self], features: Values, key: Key, manager: CoordinateManager) -> Self:
        """Makes a layer's result, which needs no checks."""
        result = object.__new__(cls)
        result._F, result.coordinate_key, result._manager = features, key, manager
        return result

    def _with(self, features: Values) -> Any:
        """Returns a tensor of the same kind, with other features at the same coordinates."""
        raise NotImplementedError

    @property
    def F(self) -> Values:
        return self._F

    @property
    def C(self) -> Values:
        """It is a copy, so that editing it cannot outdate the manager's maps."""
        if self._C is None:
            self._C = self._manager.get_coordinates(self.coordinate_key)
        return self._C

    features, coordinates = F, C
    D = dimension = _D = property(lambda self: self._manager.D)
    coordinate_manager = property(lambda self: self._manager)
    tensor_stride = property(lambda self: self.coordinate_key.get_tensor_stride())
    shape = property(lambda self: self._F.shape)
    device = property(lambda self: self._F.device)
    dtype = property(lambda self: self._F.dtype)
    requires_grad = property(lambda self: self._F.requires_grad)

    def __len__(self) -> int:
        return len(self._F)

    def size(self) -> torch.Size:
        return self._F.shape

    def get_device(self) -> int:
        return self._F.get_device()

    def requires_grad_(self, requires_grad: bool = True) -> None:
        self._F.requires_grad_(requires_grad)

    def _convert(self: Self, method: str) -> Self:
        """As in the original, and unlike in torch, the tensor itself changes."""
        self._F = getattr(self._F, method)()
        return self

    float = partialmethod(_convert, "float")
    double = partialmethod(_convert, "double")
    detach = partialmethod(_convert, "detach")

    def __repr__(self) -> str:
        parts = f"coordinates={self.C}", f"features={self._F}", repr(self.coordinate_key)
        return f"{type(self).__name__}(\n  " + "\n  ".join(parts) + ")"

    # ---- Scenes

    @property
    def decomposition_permutations(self) -> list[Values]:
        return self._manager.origin_map(self.coordinate_key)[1]

    _batchwise_row_indices = decomposition_permutations

    def _rows_by_scene(self) -> list[Values]:
        return self._manager.rows_by_scene(self.coordinate_key)

    def coordinates_at(self, batch_index: int) -> Values:
        return self.C[:, 1:].index_select(0, self._rows_by_scene()[batch_index])

    def features_at(self, batch_index: int) -> Values:
        return self._F.index_select(0, self._rows_by_scene()[batch_index])

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Values, Values]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    @property
    def decomposed_coordinates(self) -> list[Values]:
        return [self.C[:, 1:].index_select(0, rows) for rows in self._rows_by_scene()]

    @property
    def decomposed_features(self) -> list[Values]:
        return [self._F.index_select(0, rows) for rows in self._rows_by_scene()]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Values], list[Values]]:
        return self.decomposed_coordinates, self.decomposed_features

    # ---- Arithmetic

    def _check_manager(self, other: Any) -> None:
        require(isinstance(other, Tensor), "an operand is neither a SparseTensor nor a TensorField")
        require(
            other._manager is self._manager,
            "the tensors have different coordinate managers; pass one's coordinate_manager when "
            "you create the other, or use SparseTensorOperationMode.SHARE_COORDINATE_MANAGER",
        )

    def _is_same_key(self, other: Any) -> None:
        self._check_manager(other)
        key, other_key = self.coordinate_key, other.coordinate_key
        if key is not other_key and key != other_key:
            require(False, f"the tensors have {key} and {other_key}; expected the same key")

    def _update(self: Self, in_place: Binary, other: Tensor) -> Self:
        self._is_same_key(other)
        self._F = in_place(self._F, other._F)
        return self

    def _combine(self, function: Binary, other: Any) -> Any:
        if not isinstance(other, Tensor):
            return self._with(function(self._F, other))
        if isinstance(self, TensorField) or self.coordinate_key == other.coordinate_key:
            self._is_same_key(other)
            return self._with(function(self._F, other._F))
        # As in the original, a site that only `self` has keeps its features whatever the operation,
        # and one that only `other` has is combined with zeros. The union lists `self` first.
        self._check_manager(other)
        key, (_, places) = self._manager.union([self.coordinate_key, other.coordinate_key])
        padded = torch.nn.functional.pad(self._F, (0, 0, 0, self._manager.size(key) - len(self)))
        combined = function(padded.index_select(0, places), other._F).to(padded.dtype)
        return SparseTensor._on(padded.index_copy(0, places.long(), combined), key, self._manager)

    def __add__(self, other: Any) -> Any:
        return self._combine(operator.add, other)

    def __iadd__(self: Self, other: Any) -> Self:
        return self._update(operator.iadd, other)

    __sub__ = partialmethod(_combine, operator.sub)
    __mul__ = partialmethod(_combine, operator.mul)
    __truediv__ = partialmethod(_combine, operator.truediv)
    __isub__ = partialmethod(_update, operator.isub)
    __imul__ = partialmethod(_update, operator.imul)


class SparseTensor(Tensor):
    _found: Distinct  # Only a tensor that was made from coordinates has it.

    def __init__(
        self,
        features: Values,
        coordinates: Values | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: Key | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        self.quantization_mode = Mode(quantization_mode)
        sites = self._set_up(features, coordinates, coordinate_map_key, coordinate_manager, device)
        if sites is not None:
            self.coordinate_key, self._found = self._manager.insert(sites, tensor_stride)
            self._F = _quantized(self._F, self._found, self.quantization_mode)
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    @property
    def coordinate_map_key(self) -> Key:
        return self.coordinate_key

    @coordinate_map_key.setter
    def coordinate_map_key(self, key: Key) -> None:
        self.coordinate_key = key

    @cached_property
    def unique_index(self) -> Values:
        return self._found.first_rows.long()

    @cached_property
    def inverse_mapping(self) -> Values:
        return self._found.cell_of_row.long()

    def _with(self, features: Values) -> SparseTensor:
        return SparseTensor._on(features, self.coordinate_key, self._manager)

    def _cells(self, corner: Values | None, in_strides: bool) -> tuple[Values, Values, Values]:
        """Returns the sites counted from a corner (1, D), that corner, and the tensor stride."""
        stride = steps_on(self.device, self.coordinate_key.name[0])[1:]
        sites = self.C.long()
        corner = self.C[:, 1:].amin(0) if corner is None else corner.to(self.device)
        require(not (corner % stride).any(), "the least coordinates are no multiples of the stride")
        cells = (sites[:, 1:] - corner) // stride if in_strides else sites[:, 1:] - corner
        return (
            torch.cat([sites[:, :1], cells], 1),
            corner.reshape(1, -1),
            stride.to("cpu", copy=True),
        )

    def dense(
        self, shape: Any = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[Values, Values, Any]:
        """Returns the grid (B, C, ...), the least coordinates and the tensor stride.

        Without `min_coordinate` the grid starts at 0, although the sites' least are returned.
        """
        zeros, channels = self.C.new_zeros(self.D), self._F.shape[1]
        if not len(self):
            require(shape is not None, "the tensor is empty; expected a shape to make it dense")
            return self._F.new_zeros(shape[0], channels, *shape[2:]), zeros, self.tensor_stride
        start = (
            min_coordinate if isinstance(min_coordinate, Values) else zeros + (min_coordinate or 0)
        )
        cells, corner, stride = self._cells(start, contract_stride)
        require(
            cells.min() >= 0, "a site is below min_coordinate, which is 0 unless you give another"
        )
        sides = (cells.amax(0) + 1).tolist()
        if shape is not None:
            needed, sides = sides, [shape[0], *shape[2:]]
            fits = len(sides) == len(needed) and all(map(operator.le, needed, sides))
            require(
                fits, f"shape is {tuple(shape)}; expected a batch and sides of at least {needed}"
            )
        grid = self._F.new_zeros(sides[0], channels, *sides[1:])
        grid.movedim(1, -1).index_put_(cells.unbind(1), self._F)
        least = self.C[:, 1:].amin(0, keepdim=True) if min_coordinate is None else corner
        return grid, least, stride

    def sparse(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[Values, Values, Values]:
        """Returns torch's sparse tensor (B, ..., C), its first site and the tensor stride."""
        cells, corner, stride = self._cells(min_coords, contract_coords)
        unit = stride.to(self.device) if contract_coords else 1
        shape = (cells.amax(0) + 1).tolist()
        if max_coords is not None:
            shape[1:] = ((max_coords.to(self.device) - corner) // unit + 1).flatten().tolist()
        size = *shape, self._F.shape[1]
        values = torch.sparse_coo_tensor(cells.T, self._F, size, check_invariants=True)
        return values, corner // unit, stride

    def features_at_coordinates(self, query_coordinates: Values) -> Values:
        self._manager.check_rows(self.coordinate_key, self._F)
        return interpolate(self._F, *self._manager.corners(self.coordinate_key, query_coordinates))

    def interpolate(self, X: TensorField) -> TensorField:
        features = self.features_at_coordinates(X._manager.sites(X.coordinate_key))
        return TensorField._on(features, X.coordinate_key, X._manager)

    def slice(self, X: Tensor) -> TensorField:
        """Gives each of the points that `X` was made from the features of its cell."""
        if isinstance(X, TensorField):
            self._check_manager(X)
            self._manager.check_rows(self.coordinate_key, self._F)
            cells = self._manager.parents(X.coordinate_key, self.coordinate_key)
            return X._with(gather_rows(self._F, cells))
        self._is_same_key(X)
        rows = X.inverse_mapping  # type: ignore[attr-defined]
        mode = self.quantization_mode
        return TensorField(self._F[rows], self.C[rows], 1, None, self._manager, mode)

    def cat_slice(self, X: TensorField) -> TensorField:
        require(isinstance(X, TensorField), "cat_slice expects a TensorField")
        return X._with(torch.cat([self.slice(X)._F, X._F], 1))


class TensorField(Tensor):
    quantization_mode = Mode.UNWEIGHTED_AVERAGE

    def __init__(
        self,
        features: Values,
        coordinates: Values | None = None,
        tensor_stride: Any = 1,
        coordinate_field_map_key: Key | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        self.quantization_mode, key = Mode(quantization_mode), coordinate_field_map_key
        self._C = self._set_up(features, coordinates, key, coordinate_manager, device)
        if self._C is not None:
            self.coordinate_key = self._manager.insert_field(self._C, tensor_stride)
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    coordinate_field_map_key = property(lambda self: self.coordinate_key)

    def _with(self, features: Values) -> TensorField:
        result = TensorField._on(features, self.coordinate_key, self._manager)
        result.quantization_mode = self.quantization_mode
        return result

    def inverse_mapping(self, sparse_tensor_map_key: Key) -> Values:
        return self._manager.parents(self.coordinate_key, sparse_tensor_map_key).long()

    def sparse(
        self,
        tensor_stride: Any = 1,
        coordinate_map_key: Key | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """Merges the points of each cell. Given sites that hold no point get zeros."""
        manager, field, key = self._manager, self.coordinate_key, coordinate_map_key
        mode = quantization_mode or self.quantization_mode
        require(
            mode is Mode.RANDOM_SUBSAMPLE or mode in _REDUCTIONS,
            f"quantization_mode is {mode}; expected a subsample, average, sum or maximum",
        )
        manager.check_rows(field, self._F)
        if key is None:
            key, found = manager.quantize(field, tensor_stride)
            features = _quantized(self._F, found, mode)
        elif mode is Mode.RANDOM_SUBSAMPLE:
            features = gather_rows(
                self._F, rows_at(manager.rounded(field, key), manager.sites(key))
            )
        else:
            cells = manager.parents(field, key)
            features = scatter_reduce(self._F, cells, _REDUCTIONS[mode], manager.size(key))
        return SparseTensor._on(features, key, manager)

    def splat(self) -> SparseTensor:
        """Shares each point's features among the corners of its cell, by multilinear weights."""
        manager, key = self._manager, self._manager.around(self.coordinate_key)
        corners = manager.corners(key, manager.sites(self.coordinate_key))
        return SparseTensor._on(add_weighted(self._F, *corners, manager.size(key)), key, manager)
