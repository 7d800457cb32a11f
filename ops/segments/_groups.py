"""The operators that reduce groups of rows. A row is a slice of the input along the axis `dim`.

Each takes its groups in one of two forms. `index` (N,) gives each row's group, or -1 for none.
`offsets` (V + 1,) says that group v is the rows from offsets[v] up to offsets[v + 1].

`skips_nan` gives a minimum and a maximum torch_scatter's meaning, for its adapter. A maximum then
starts from the dtype's lowest finite value, and only a greater value replaces that, so neither NaN
nor minus infinity wins. A group that has rows but no winner gives 0 by index, and the starting
value by offsets. A minimum is the mirror image.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.ops.points._clouds import as_size, has_entries
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_range, check_tensor
from cvops.registry.tensors import Outline, can_read

MAX_GROUPS = 2**29
EXTREMES = "min", "max"
_REDUCTIONS = "sum", "mean", *EXTREMES
_GROUPS = "Tensor input, Tensor? index, Tensor? offsets, SymInt num_groups, int dim"
_REDUCTION = f"{_GROUPS}, str reduce, bool skips_nan"


def _check_groups(
    dtypes: Sequence[torch.dtype],
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
) -> None:
    if input.dtype not in dtypes:
        raise ValueError(f"input has dtype {input.dtype}; expected {' or '.join(map(str, dtypes))}")
    shape = input.shape
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim is {dim}; expected an axis of input, whose shape is {tuple(shape)}")
    check_range("num_groups", num_groups, 0, MAX_GROUPS)
    if index is not None and offsets is None:
        check_tensor("index", index, INTEGER_DTYPES, "N", shape[dim])
    elif offsets is not None and index is None:
        check_tensor("offsets", offsets, INTEGER_DTYPES, "num_groups + 1", num_groups + 1)
    else:
        raise ValueError("index and offsets are both given or both None; expected one of them")


def _check_reduction(
    dtypes: Sequence[torch.dtype],
    choices: Sequence[str],
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
    reduce: str,
    skips_nan: bool,
) -> None:
    _check_groups(dtypes, input, index, offsets, num_groups, dim)
    if reduce not in choices:
        raise ValueError(f"reduce is {reduce!r}; expected {' or '.join(map(repr, choices))}")


def _check_values(
    input: Tensor, index: Tensor | None, offsets: Tensor | None, num_groups: int, dim: int, *_: Any
) -> None:
    if offsets is not None:
        first, last, rows = int(offsets[0]), int(offsets[-1]), input.shape[dim]
        if first < 0 or last > rows:
            raise ValueError(f"offsets run from {first} to {last}; expected 0 to at most N={rows}")
        if (falls := offsets[1:] < offsets[:-1]).any():
            place = int(falls.nonzero()[0])
            raise ValueError(f"offsets fall after entry {place}; expected them in rising order")
    elif index is not None and index.numel():
        for group in map(int, torch.aminmax(index)):
            if not -1 <= group < num_groups:
                raise ValueError(
                    f"index has {group}; expected -1 for no group, or at least 0 and less than "
                    f"num_groups={num_groups}"
                )


def _one_row_a_group(input: Tensor, num_groups: int, dim: int, dtype: torch.dtype) -> Tensor:
    shape = list(input.shape)
    shape[dim] = num_groups
    return input.new_empty(shape, dtype=dtype)


def _reduced(*, input: Tensor, num_groups: int, dim: int) -> Tensor:
    return _one_row_a_group(input, num_groups, dim, input.dtype)


def _positions(*, input: Tensor, num_groups: int, dim: int) -> Tensor:
    return _one_row_a_group(input, num_groups, dim, torch.int64)


def _saved(
    needs: list[bool],
    result: Tensor,
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
    reduce: str,
    skips_nan: bool,
) -> tuple[Any, ...]:
    kept = input if reduce in EXTREMES else Outline(input)
    return kept, index, offsets, num_groups, dim, reduce, skips_nan


reduce_groups = Operator(
    "reduce_groups",
    _REDUCTION,
    differentiable=("input",),
    check=partial(_check_reduction, FLOAT_DTYPES, _REDUCTIONS),
    check_values=_check_values,
    output=_reduced,
    saves=_saved,
)
reduce_integer_groups = Operator(
    "reduce_integer_groups",
    _REDUCTION,
    differentiable=(),
    check=partial(_check_reduction, INTEGER_DTYPES, _REDUCTIONS),
    check_values=_check_values,
    output=_reduced,
)
# Returns the row that holds each minimum or maximum, or -1 where there is none.
group_winners = Operator(
    "group_winners",
    _REDUCTION,
    differentiable=(),
    check=partial(_check_reduction, (*FLOAT_DTYPES, *INTEGER_DTYPES), EXTREMES),
    check_values=_check_values,
    output=_positions,
)
group_softmax = Operator(
    "group_softmax",
    _GROUPS,
    differentiable=("input",),
    check=partial(_check_groups, FLOAT_DTYPES),
    check_values=_check_values,
    output=lambda *, input: input.new_empty(input.shape),
)


def reduction_for(input: Tensor) -> Operator:
    return reduce_integer_groups if input.dtype in INTEGER_DTYPES else reduce_groups


def count_groups(index: Tensor) -> int:
    """Returns the greatest index plus one, which synchronises an accelerator."""
    if can_read(index):
        return max(int(index.max()) + 1, 0) if index.numel() else 0
    # A graph cannot branch on whether the index is empty.
    return as_size(torch.nn.functional.pad(index.flatten().long() + 1, (0, 1)).max())


def count_segments(offsets: Tensor) -> int:
    """Malformed offsets give 0, so that the operator's check goes on to name them."""
    return offsets.shape[0] - 1 if has_entries(offsets) else 0
