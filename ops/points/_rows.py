"""Gathering and reducing whole rows by index, for the ops whose features are (N, C)."""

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


# Returns `features[indices]`, with a row of zeros for an index outside [0, N).
gather_rows = Operator(
    "gather_rows",
    "Tensor features, Tensor indices",
    differentiable=("features",),
    check=_check_gather,
    output=lambda features, indices: features.new_empty(indices.shape[0], features.shape[1]),
    saves=("indices",),
)
# Reduces the rows of each of V groups, where V is the length of `counts`. A row whose group is
# outside [0, V) is dropped. A mean divides by the group's count, or by 1 if that is 0. Sums of
# float32 accumulate in float64. A maximum starts at minus infinity and treats NaN as the greatest
# value, and its gradient goes to the first row that attains it. "max_or_zero" is a maximum that
# gives 0 in place of minus infinity.
reduce_rows = Operator(
    "reduce_rows",
    "Tensor features, Tensor groups, Tensor counts, str reduce_type",
    differentiable=("features",),
    check=_check_reduce,
    output=lambda *, features, counts: features.new_empty(counts.shape[0], features.shape[1]),
    saves=_saved,
)
