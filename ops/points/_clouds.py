"""Checks that the point-cloud ops share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_tensor

# This limits the samples per cloud, the neighbours per centre, and the points per voxel or box.
MAX_COUNT = 2**28


def check_numbering(name: str, count: Any) -> None:
    """Checks that int32 can index `count` rows. A symbolic count is checked when the graph runs."""
    if isinstance(count, int) and count >= 2**31:
        raise ValueError(f"{name} has {count} points; expected fewer than 2^31, for int32 indices")


def has_entries(offsets: Tensor) -> bool:
    """Whether it is a list that is not empty. A symbolic length is checked when the graph runs."""
    return offsets.dim() == 1 and not (isinstance(offsets.shape[0], int) and offsets.shape[0] == 0)


def as_size(count: Tensor) -> Any:
    """Reads an integer tensor of one element, in a way that an exported graph repeats."""
    # TorchScript's tracer takes sizes as tensors, and would record a number as a constant.
    return count if torch.jit.is_tracing() else count.item()


def check_cloud(name: str, points: Tensor, batch: Any = None, columns: Any = None) -> torch.Size:
    shape = check_tensor(name, points, FLOAT_DTYPES, "B, N, C", batch, None, columns)
    check_numbering(name, shape[1])
    return shape


def check_radius(radius: float) -> None:
    if not radius > 0:
        raise ValueError(f"radius is {radius}; expected a positive number")


def check_counts(name: str, counts: Tensor | None, batch: Any = None) -> int:
    """Checks the clouds' sizes in the stacked form, which concatenates clouds, and returns B."""
    if counts is None:
        raise ValueError(f"{name} is None; expected both tensors of counts, or neither")
    return check_tensor(name, counts, INTEGER_DTYPES, "B", batch)[0]


def check_total(name: str, counts: Tensor, total: int) -> None:
    values = counts.tolist()
    if min(values, default=0) < 0 or sum(values) != total:
        raise ValueError(f"{name} is {values}; expected counts that add up to {total}")


def check_indices(features: Tensor, indices: Tensor, *_: Any) -> None:
    if indices.numel():
        for index in map(int, torch.aminmax(indices)):
            if not 0 <= index < features.shape[2]:
                raise ValueError(
                    f"indices has {index}; expected at least 0 and less than N={features.shape[2]}"
                )
