"""Moving whole rows by index, for the ops whose features are (N, C)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_tensor
from cvops.registry.tensors import Outline


def _check_gather(features: Tensor, indices: Tensor) -> None:
    check_tensor("features", features, FLOAT_DTYPES, "N, C", None, None)
    check_tensor("indices", indices, INTEGER_DTYPES, "M", None)


def _check_reduce(features: Tensor, groups: Tensor, counts: Tensor, reduce_type: str) -> None:
    rows, _ = check_tensor("features", features, FLOAT_DTYPES, "N, C", None, None)
    check_tensor("groups", groups, INTEGER_DTYPES, "N", rows)
    check_tensor("counts", counts, INTEGER_DTYPES, "V", None)
    if reduce_type not in ("max", "sum", "mean", "max_or_zero"):
        raise ValueError(f"reduce_type is {reduce_type!r}; expected 'max', 'sum' or 'mean'")


def _saved(
    needs: list[bool], _: Tensor, features: Tensor, groups: Tensor, counts: Tensor, reduce_type: str
) -> tuple[Any, ...]:
    kept = features if reduce_type.startswith("max") else Outline(features)
    return kept, groups, counts, reduce_type


# An index outside [0, N) gives zeros.
gather_rows = Operator(
    "gather_rows",
    "Tensor features, Tensor indices",
    differentiable=("features",),
    check=_check_gather,
    output=lambda features, indices: features.new_empty(indices.shape[0], features.shape[1]),
    saves=("indices",),
)
# A row whose group is outside [0, V) is dropped. A mean divides by the group's count, or by 1. Sums
# of float32 are kept in float64. A maximum starts at minus infinity, counts NaN as the greatest
# value, and has the gradient of the first row with it. "max_or_zero" gives 0 for minus infinity.
reduce_rows = Operator(
    "reduce_rows",
    "Tensor features, Tensor groups, Tensor counts, str reduce_type",
    differentiable=("features",),
    check=_check_reduce,
    output=lambda *, features, counts: features.new_empty(counts.shape[0], features.shape[1]),
    saves=_saved,
)
