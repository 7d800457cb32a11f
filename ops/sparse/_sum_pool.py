"""The differentiable operator that sums or averages features by a rulebook of _tables.py."""

from __future__ import annotations

from torch import Tensor

from cvops.ops.points._clouds import check_numbering
from cvops.ops.sparse._tables import check_table
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_tensor


def _check(features: Tensor, table: Tensor, mean: bool) -> None:
    rows, _ = check_tensor("features", features, FLOAT_DTYPES, "N, C", None, None)
    check_numbering("features", rows)
    check_table(table)


# Each output row is the sum of the input rows that its row of the rulebook names. With `mean` that
# is divided by their number, so empty cells do not count. A row with no input is 0, and an entry
# below -1 makes its row NaN. No tap may read a row twice.
sparse_sum_pool = Operator(
    "sparse_sum_pool",
    "Tensor features, Tensor table, bool mean",
    differentiable=("features",),
    check=_check,
    output=lambda features, table, mean: features.new_empty(table.shape[0], features.shape[1]),
    saves=("table",),
)
