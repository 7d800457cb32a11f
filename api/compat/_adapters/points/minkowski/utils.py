"""`MinkowskiEngine.utils`: quantizing points, collating scenes and initialising kernels."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from cvops.compat._adapters.points.minkowski.manager import distinct
from cvops.compat._adapters.points.minkowski.options import not_served, require
from cvops.ops.segments.reduce import scatter_reduce

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "fnv_hash_vec",
    "kaiming_normal_",
    "quantize",
    "quantize_label",
    "ravel_hash_vec",
    "sparse_collate",
    "sparse_quantize",
    "summary",
    "unique_coordinate_map",
]


def _tensor(values: Any) -> Tensor:
    """It copies an array, which may be read-only or have negative strides."""
    return torch.from_numpy(values.copy()) if isinstance(values, np.ndarray) else values


def _floored(values: Any) -> Tensor:
    values = _tensor(values)
    return (values.floor() if values.is_floating_point() else values).int()


def _like(given: Any, results: Sequence[Tensor]) -> list[Any]:
    return [x.numpy() if isinstance(given, np.ndarray) else x for x in results]


def _rows(values: Any, rows: Any) -> Any:
    rows = torch.as_tensor(rows)
    return values[rows.cpu().numpy() if isinstance(values, np.ndarray) else rows.to(values.device)]


def unique_coordinate_map(coordinates: Tensor, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    """The stride only labels the sites, and does not round them."""
    (found,) = distinct(_floored(coordinates))
    return found.first_rows.long(), found.cell_of_row.long()


def quantize(coords: Any) -> list[Any]:
    return _like(coords, unique_coordinate_map(coords))


def quantize_label(coords: Any, labels: Any, ignore_label: int) -> list[Any]:
    """Returns each cell's first row, each row's cell, and each cell's label if its rows agree."""
    (found,) = distinct(_floored(coords))
    values, count = _tensor(labels).int(), len(found.cells)
    require(values.numel() == len(coords), "expected one label for each row of the coordinates")
    least, greatest = (
        scatter_reduce(values.flatten(), found.cell_of_row, end, count) for end in ("min", "max")
    )
    results = *found[1:], least.where(least == greatest, ignore_label)
    return [x.numpy() if isinstance(coords, np.ndarray) else x.long() for x in results]


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Returns those asked for of the cells, their features and labels, the index and the inverse.

    As in the original, the cells and maps are tensors unless there are labels. With labels they
    are of the coordinates' kind, and `return_maps_only` and `device` are not read.
    """
    require(coordinates.ndim == 2, f"coordinates is {tuple(coordinates.shape)}; expected (N, D)")
    require(
        features is None or len(features) == len(coordinates),
        "expected one row of features for each row of the coordinates",
    )
    size = quantization_size
    if hasattr(size, "__len__") and isinstance(coordinates, Tensor):
        size = torch.as_tensor(size, dtype=torch.float32, device=coordinates.device)
    is_scaled = size is not None and (hasattr(size, "__len__") or size != 1)
    if hasattr(size, "__len__") and isinstance(coordinates, np.ndarray):
        size = np.asarray(size)
    cells: Any = _floored(coordinates / size if is_scaled else coordinates)
    if labels is None:
        cells = cells.to(device)
        index, inverse, merged_labels = *unique_coordinate_map(cells), None
        if return_maps_only:
            return (index, inverse) if return_inverse else index
    else:
        (cells,) = _like(coordinates, [cells])
        index, inverse, merged_labels = quantize_label(cells, labels, ignore_label)
    results = [_rows(x, index) for x in (cells, features) if x is not None]
    wanted = (merged_labels, labels is not None), (index, return_index), (inverse, return_inverse)
    results += [x for x, is_wanted in wanted if is_wanted]
    return results[0] if len(results) == 1 else tuple(results)


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """Returns each row's 64-bit Fowler-Noll-Vo hash."""
    hashes = np.full(len(arr), 0xCBF29CE484222325, np.uint64)
    for column in arr.astype(np.uint64).T:
        hashes = hashes * np.uint64(0x100000001B3) ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """Returns each row's linear index in the rows' bounding box."""
    keys = np.zeros(len(arr), np.uint64)
    for column in (arr - arr.min(0)).astype(np.uint64).T:
        keys = keys * (column.max() + np.uint64(1)) + column
    return keys


def batched_coordinates(
    coords: Any, dtype: torch.dtype = torch.int32, device: Any = None
) -> Tensor:
    """Joins the scenes, by default on the CPU, with each one's number as the first column."""
    require(dtype in (torch.int32, torch.float32), f"dtype is {dtype}; expected int32 or float32")
    shapes = {tuple(x.shape[1:]) for x in coords}
    require(
        [len(x) for x in shapes] == [1], "expected one or more scenes (N, D), all with the same D"
    )
    scenes = (_floored(x) if dtype is torch.int32 else _tensor(x).float() for x in coords)
    numbered = [torch.nn.functional.pad(x, (1, 0), value=i) for i, x in enumerate(scenes)]
    return torch.cat([x.to("cpu" if device is None else device) for x in numbered])


def sparse_collate(
    coords: Any,
    feats: Any,
    labels: Any = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """Only the coordinates go to `device`. Labels that are plain numbers stay a list."""
    if device is None and len(coords) and isinstance(coords[0], Tensor):
        device = coords[0].device
    sites, features = batched_coordinates(coords, dtype, device), torch.cat([*map(_tensor, feats)])
    require(len(sites) == len(features), f"got {len(sites)} sites and {len(features)} features")
    if labels is None:
        return sites, features
    listed = [*map(_tensor, labels)]
    return sites, features, torch.cat(listed) if isinstance(listed[0], Tensor) else listed


def batch_sparse_collate(
    data: Any, dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    coords, feats, *labels = zip(*data)
    require(len(labels) < 2, "expected coordinates, features and perhaps labels for each scene")
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """Collates (coordinates, features, labels), and stops before the scene that passes a limit."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Any) -> tuple[Any, ...]:
        limit, totals = self.limit_numpoints, itertools.accumulate(len(x[0]) for x in list_data)
        kept = [x for x, total in zip(list_data, totals) if limit <= 0 or total <= limit]
        if len(kept) < len(list_data):
            logging.getLogger(__name__).warning(
                "Only %d of %d scenes fit in %d points.", len(kept), len(list_data), limit
            )
        require(kept, f"the first scene has more than limit_numpoints={limit} points")
        return batch_sparse_collate(kept, self.dtype, self.device)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """A kernel is (taps, I, O). The original reads a matrix as (O, I), although it is (I, O)."""
    require(tensor.dim() in (2, 3), f"tensor is {tuple(tensor.shape)}; expected 2 or 3 axes")
    require(mode.lower() in ("fan_in", "fan_out"), f"mode is {mode!r}; expected fan_in or fan_out")
    first, second, *last = tensor.shape
    fan_in, fan_out = (first * second, first * last[0]) if last else (second, first)
    fan = fan_in if mode.lower() == "fan_in" else fan_out
    return torch.nn.init.normal_(
        tensor, 0, torch.nn.init.calculate_gain(nonlinearity, a) / fan**0.5
    )


def summary(*args: Any, **kwargs: Any) -> NoReturn:
    raise not_served("utils.summary", "print(model) lists the layers.")
