"""The coordinate manager, which owns the sets of sites and caches the maps between them."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.compat._adapters.points.minkowski.options import (
    KernelGenerator,
    MinkowskiAlgorithm,
    Region,
    RegionType,
    convert_to_int_list,
    require,
)
from cvops.ops.sparse._fields import cells_of, corner_weights
from cvops.ops.sparse._given_sites import sparse_distinct, sparse_lookup
from cvops.ops.sparse._pairs import Geometry, Pairs, Sites

__all__ = ["CoordinateManager", "CoordinateMapKey"]

Stride = tuple[int, ...]
Name = tuple[Stride, str]  # a tensor stride, and a label that tells its sets of sites apart

# A network that strides once mostly goes on to do so four times. An accelerator therefore finds
# that many levels ahead, and counts them in one synchronisation.
LEVELS_AT_ONCE = {"cpu": 1, "accelerator": 4}


@lru_cache(maxsize=1024)
def steps_on(device: torch.device, stride: Stride) -> Tensor:
    """Returns the stride after a 1 for the batch index. Copying it each time would synchronise."""
    return torch.tensor((1, *stride), dtype=torch.int32, device=device)


@lru_cache(maxsize=1024)
def _offsets_on(device: torch.device, region: Region, stride: Stride) -> Tensor:
    return torch.tensor(region.offsets(stride), dtype=torch.int32, device=device)


def _cube(device: torch.device, side: int, stride: Stride) -> Tensor:
    return _offsets_on(device, Region((side,) * len(stride), (1,) * len(stride), False), stride)


def rows_at(sites: Tensor, queries: Tensor) -> Tensor:
    """Returns the first row of `sites` that equals each query, or -1."""
    return sparse_lookup(sites, queries, _cube(sites.device, 1, (1,) * (sites.shape[1] - 1)))[:, 0]


class Distinct(NamedTuple):
    cells: Tensor
    first_rows: Tensor
    cell_of_row: Tensor


def distinct(sites: Tensor, *strides: Stride) -> list[Distinct]:
    """Rounds the sites down to each stride in turn, and keeps the distinct ones of each level."""
    rows, padded, counts = sites.shape[0], [], []
    for stride in strides or [(1,) * (sites.shape[1] - 1)]:
        sites, first_rows, cell_of_row, count = sparse_distinct(
            sites, steps_on(sites.device, stride)
        )
        padded.append((sites, first_rows, cell_of_row))
        counts.append(count)
    sizes = [rows, *(torch.cat(counts) if len(counts) > 1 else counts[0]).tolist()]
    return [
        Distinct(cells[:after], first_rows[:after], cell_of_row[:before])
        for (cells, first_rows, cell_of_row), before, after in zip(padded, sizes, sizes[1:])
    ]


class CoordinateMapKey:
    """Names a set of sites in a manager. Given only a number of columns, it is not set yet."""

    def __init__(self, tensor_stride: Any, string_id: str = "") -> None:
        self._identity: Name | None = None
        self._columns = tensor_stride if isinstance(tensor_stride, int) else 1 + len(tensor_stride)
        if not isinstance(tensor_stride, int):
            self.set_key(tensor_stride, string_id)

    @property
    def name(self) -> Name:
        require(self._identity, "the coordinate map key is not set")
        return self._identity  # type: ignore[return-value]

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        stride, label = tensor_stride if string_id is None else (tensor_stride, string_id)
        self._identity = tuple(convert_to_int_list(stride, self._columns - 1)), label

    def is_key_set(self) -> bool:
        return self._identity is not None

    def get_key(self) -> tuple[list[int], str]:
        return list(self.name[0]), self.name[1]

    def get_tensor_stride(self) -> list[int]:
        return list(self.name[0])

    def get_coordinate_size(self) -> int:
        return self._columns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self.is_key_set() and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        stride, label = self._identity or ((), "")
        return f"coordinate map key:{list(stride)}{label and ':'}{label}"


Key = CoordinateMapKey


class CoordinateManager:
    """Its sets of sites never change, and no caller sees their tensors, so no map goes stale.

    The arguments after `D` tune the original's kernels, and change no result.
    """

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: Any = None,
        allocator_type: Any = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
    ) -> None:
        require(D > 0, f"D is {D}; expected at least 1")
        self.D, self.minkowski_algorithm = D, minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
        self._sites: dict[Name, Tensor] = {}  # int32 sites, or a field's floating-point points
        self._keys: dict[Name, Key] = {}
        self._pairs: dict[tuple[Name, Name, Region], Pairs] = {}
        self._parents: dict[tuple[Name, Name], Tensor] = {}
        self._levels_ahead: dict[tuple[Name, Stride], list[Distinct]] = {}
        # The batch indices of all inserted sets, but for those that have not been read yet.
        self._scenes: list[int] = []
        self._unread: list[Key] = []
        self._origin: Key | None = None
        self._rows_by_scene: dict[Name, list[Tensor]] = {}

    def __repr__(self) -> str:
        sets = "".join(f"\n\t{self._keys[name]}: {len(x)} rows" for name, x in self._sites.items())
        return f"CoordinateManager({sets}\n)"

    # ---- Sets of sites

    def sites(self, key: Key) -> Tensor:
        sites = self._sites.get(key._identity)  # type: ignore[arg-type]
        if sites is None:
            require(False, f"{key} is not in this coordinate manager")
        return sites  # type: ignore[return-value]

    def check_rows(self, key: Key, features: Tensor) -> None:
        if features.shape[0] != (rows := self.sites(key).shape[0]):
            require(False, f"features has {len(features)} rows; expected the {rows} of {key}")

    def _unused(self, stride: Stride, label: str) -> Name:
        numbered = (f"{label}-{number}" for number in itertools.count(len(self._sites)))
        labels = itertools.chain([label], numbered)
        return next((stride, x) for x in labels if (stride, x) not in self._sites)

    def add(self, sites: Tensor, stride: Stride, label: str) -> Key:
        """Stores distinct sites, under another label if this one is taken."""
        name = self._unused(stride, label)
        self._sites[name], self._keys[name] = sites, Key(*name)
        return self._keys[name]

    def _check_coordinates(self, coordinates: Tensor) -> None:
        shape = tuple(coordinates.shape)
        require(shape[1:] == (1 + self.D,), f"coordinates is {shape}; expected (N, {1 + self.D})")

    def insert(self, coordinates: Tensor, stride: Any, label: str = "") -> tuple[Key, Distinct]:
        self._check_coordinates(coordinates)
        whole = coordinates.detach().floor() if coordinates.is_floating_point() else coordinates
        (found,) = distinct(whole.int())
        self._unread.append(self.add(found.cells, self._per_axis(stride), label))
        return self._unread[-1], found

    def _per_axis(self, stride: Any) -> Stride:
        return tuple(convert_to_int_list(stride, self.D))

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> tuple[Key, tuple[Tensor, Tensor]]:
        key, found = self.insert(coordinates, tensor_stride, string_id)
        return key, (found.first_rows.long(), found.cell_of_row.long())

    def insert_field(self, coordinates: Tensor, tensor_stride: Any, string_id: str = "") -> Key:
        self._check_coordinates(coordinates)
        points = coordinates.detach().to(torch.float32, copy=True)
        self._unread.append(self.add(points, self._per_axis(tensor_stride), f"field{string_id}"))
        return self._unread[-1]

    def quantize(self, field: Key, stride: Any, label: str = "") -> tuple[Key, Distinct]:
        """Stores the cells of a field's points, and remembers each point's cell."""
        points, stride = self.sites(field), self._per_axis(stride)
        (found,) = distinct(cells_of(points, steps_on(points.device, stride)))
        key = self.add(found.cells, stride, label)
        self._parents[field.name, key.name] = found.cell_of_row
        return key, found

    def stride(self, coordinate_map_key: Key, stride: Any, string_id: str = "") -> Key:
        """Returns the sites rounded down to a larger stride, or the set that has that name."""
        sites, factors = self.sites(coordinate_map_key), self._per_axis(stride)
        fine, label = name = coordinate_map_key.name
        coarse = tuple(x * y for x, y in zip(fine, factors)), string_id or label
        if coarse not in self._sites:
            levels = self._levels_ahead.pop((name, factors), None)
            if not levels:
                powers = range(2, LEVELS_AT_ONCE["cpu" if sites.is_cpu else "accelerator"] + 1)
                further = (tuple(x * y**power for x, y in zip(fine, factors)) for power in powers)
                levels = distinct(sites, coarse[0], *(x for x in further if max(x) < 2**31))
            self.add(levels[0].cells, *coarse)
            self._parents[name, coarse] = levels[0].cell_of_row
            self._levels_ahead[coarse, factors] = levels[1:]
        return self._keys[coarse]

    def outputs_of(self, key: Key, kernel: KernelGenerator, is_transposed: bool) -> Key:
        """Returns the sites of a convolution's result."""
        factors = kernel.kernel_stride
        if not (is_transposed or kernel.expand_coordinates):
            return key if max(factors) == 1 else self.stride(key, factors)
        sites, given = self.sites(key), key.name[0]
        if is_transposed and any(x % y for x, y in zip(given, factors)):
            require(False, f"the tensor stride is {given}; expected multiples of stride={factors}")
        stride = tuple(x // y if is_transposed else x * y for x, y in zip(given, factors))
        if not kernel.expand_coordinates and (stride, "") in self._sites:
            return self._keys[stride, ""]
        offsets = _offsets_on(sites.device, kernel.region(), stride if is_transposed else given)
        reached = (sites[:, None] + offsets).flatten(0, 1)
        if not is_transposed and max(stride) > 1:
            reached = reached[(reached % steps_on(sites.device, stride) == 0).all(1)]
        return self.add(distinct(reached)[0].cells, stride, "")

    def union(self, keys: list[Key]) -> tuple[Key, tuple[Tensor, ...]]:
        """Returns the sites of all the sets, and the place among them of each set's rows."""
        sets = [self.sites(key) for key in keys]
        (found,) = distinct(torch.cat(sets))
        stride = tuple(map(min, zip(*(key.name[0] for key in keys))))
        return self.add(found.cells, stride, "merge"), found.cell_of_row.split([*map(len, sets)])

    def _get_coordinate_map_key(self, key_or_stride: Any) -> Key:
        if isinstance(key_or_stride, Key):
            return key_or_stride
        stride = self._per_axis(key_or_stride)
        names = [x for x in self._sites if x[0] == stride and not x[1].startswith("field")]
        require(names, f"the coordinate manager has no sites at tensor stride {stride}")
        return self._keys[names[0]]

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> Tensor:
        return self.sites(self._get_coordinate_map_key(coords_key_or_tensor_strides)).clone()

    get_coordinate_field = get_coordinates

    def get_unique_coordinate_map_key(self, tensor_stride: Any) -> tuple[list[int], str]:
        stride, label = self._unused(self._per_axis(tensor_stride), "unique")
        return list(stride), label

    def size(self, coordinate_map_key: Key) -> int:
        return self.sites(coordinate_map_key).shape[0]

    # ---- Maps between sets

    def pairs(self, source: Key, target: Key, region: Region, is_transposed: bool) -> Pairs:
        """Returns a rulebook. A transposed layer's is that of the opposite layer, reversed."""
        if is_transposed:
            return self.pairs(target, source, region, False).reversed()
        names: Any = source._identity, target._identity, region
        pairs = self._pairs.get(names)
        if pairs is None:
            inputs, outputs = self.sites(source), self.sites(target)
            table = sparse_lookup(inputs, outputs, _offsets_on(inputs.device, region, names[0][0]))
            is_centred = inputs is outputs and not region.is_cross and math.prod(region.size) % 2
            # The sites lie in no grid, so they have no batch size and no shape.
            ends, ones = (Sites(inputs, 0, []), Sites(outputs, 0, [])), [1] * self.D
            geometry = Geometry(region.size, ones, [0] * self.D, region.dilation)
            pairs = self._pairs[names] = Pairs(table, *ends, geometry, bool(is_centred))
        return pairs

    def parents(self, fine: Key, coarse: Key) -> Tensor:
        """Returns for each site or point of `fine` the row of its cell in `coarse`, or -1."""
        names = fine.name, coarse.name
        if names not in self._parents:
            self._parents[names] = rows_at(self.sites(coarse), self.rounded(fine, coarse))
        return self._parents[names]

    def rounded(self, fine: Key, coarse: Key) -> Tensor:
        sites = self.sites(fine)
        steps = steps_on(sites.device, tuple(max(x, 1) for x in coarse.name[0]))
        return cells_of(sites, steps) if sites.is_floating_point() else sites - sites % steps

    def corners(self, key: Key, points: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows (N, 2^D) at the corners of each point's cell, or -1, with weights."""
        self._check_coordinates(points)
        steps, offsets = steps_on(points.device, key.name[0]), _cube(points.device, 2, key.name[0])
        cells = cells_of(points.detach(), steps)
        table = sparse_lookup(self.sites(key), cells, offsets)
        return table, corner_weights(points, cells, offsets, steps)

    def around(self, field: Key) -> Key:
        """Stores the corners of the unit cells that hold a field's points."""
        points, ones = self.sites(field), (1,) * self.D
        cells = cells_of(points, steps_on(points.device, ones))[:, None]
        corners = (cells + _cube(points.device, 2, ones)).flatten(0, 1)
        return self.add(distinct(corners)[0].cells, ones, "")

    # ---- The same maps, in the forms that the original gives them

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: Any = 1,
        kernel_size: Any = 3,
        dilation: Any = 1,
        region_type: Any = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """Returns the input rows and the output rows, as (2, pairs), of each tap that has any."""
        source, target = map(self._get_coordinate_map_key, (in_key, out_key))
        kernel = KernelGenerator(
            kernel_size, stride, dilation, False, region_type, region_offset, dimension=self.D
        )
        if is_pool and kernel.kernel_size == kernel.kernel_stride:
            ends = self.stride_map(target, source) if is_transpose else None
            return {0: torch.stack(ends[::-1] if ends else self.stride_map(source, target)).int()}
        table = self.pairs(source, target, kernel.region(), is_transpose).table.T
        taps, rows = (table >= 0).nonzero().unbind(1)
        listed = torch.stack([table[taps, rows], rows.int()]).split((table >= 0).sum(1).tolist(), 1)
        return {tap: pairs for tap, pairs in enumerate(listed) if pairs.shape[1]}

    get_kernel_map = kernel_map

    def stride_map(self, in_key: Key, stride_key: Key) -> tuple[Tensor, Tensor]:
        parents = self.parents(in_key, stride_key)
        rows = (parents >= 0).nonzero()[:, 0]
        return rows, parents[rows].long()

    def union_map(self, in_keys: list[Key], out_key: Key) -> list[Tensor]:
        key, places = self.union(in_keys)
        out_key.set_key(key.name)
        return [torch.stack([torch.arange(len(x), device=x.device), x.long()]) for x in places]

    def interpolation_map_weight(self, key: Key, samples: Tensor) -> list[Tensor]:
        table, weights = self.corners(key, samples)
        rows, corners = (table >= 0).nonzero().unbind(1)
        return [table[rows, corners], rows.int(), weights[rows, corners]]

    def field_to_sparse_insert_and_map(
        self, field_map_key: Key, sparse_tensor_stride: Any, sparse_tensor_string_id: str = ""
    ) -> tuple[Key, tuple[Tensor, Tensor]]:
        key, found = self.quantize(field_map_key, sparse_tensor_stride, sparse_tensor_string_id)
        return key, (found.first_rows.long(), found.cell_of_row.long())

    # ---- Scenes

    def _batch_indices(self, key: Key) -> Tensor:
        column = self.sites(key)[:, 0]
        return column.round().int() if column.is_floating_point() else column.contiguous()

    def origin(self) -> Key:
        """Returns the sites of a global pooling: one for each batch index, in rising order."""
        if self._unread:
            column = torch.unique(torch.cat([self._batch_indices(key) for key in self._unread]))
            scenes = sorted({*self._scenes, *column.tolist()})
            require(min(scenes, default=0) >= 0, "a batch index is negative; expected at least 0")
            if self._origin is None or scenes != self._scenes:
                if self._origin is not None:
                    column = torch.unique(torch.cat([column, self._batch_indices(self._origin)]))
                sites = torch.nn.functional.pad(column[:, None], (0, self.D))
                self._origin, self._rows_by_scene = self.add(sites, (0,) * self.D, ""), {}
            self._scenes, self._unread = scenes, []
        require(self._origin, "the coordinate manager is empty")
        return self._origin  # type: ignore[return-value]

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def scenes_of(self, key: Key) -> Tensor:
        """Returns for each site the row of its scene in `origin()`."""
        names = key.name, self.origin().name
        if names not in self._parents:
            scenes = self._batch_indices(self.origin())
            self._parents[names] = torch.searchsorted(
                scenes, self._batch_indices(key), out_int32=True
            )
        return self._parents[names]

    def rows_by_scene(self, key: Key) -> list[Tensor]:
        """Returns the rows of each batch index up to the manager's greatest, in rising order."""
        self.origin()
        if key.name not in self._rows_by_scene:
            indices, rows = self._batch_indices(key).sort(stable=True)
            count = max(self._scenes, default=-1) + 1
            starts = torch.arange(count + 1, dtype=torch.int32, device=rows.device)
            sizes = torch.searchsorted(indices, starts).diff().tolist()
            self._rows_by_scene[key.name] = list(rows.split(sizes)) if sizes else []
        return self._rows_by_scene[key.name]

    def origin_map(self, key: Key) -> tuple[Tensor, list[Tensor]]:
        return self._batch_indices(self.origin()).long(), [
            *map(torch.clone, self.rows_by_scene(key))
        ]

    origin_field_map = origin_map
