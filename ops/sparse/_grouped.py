"""The operator of grouped and depthwise sparse convolution, over the rulebooks of _tables.py."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.ops.core._arguments import linear_in_first
from cvops.ops.points._clouds import check_numbering
from cvops.ops.sparse._tables import check_table
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_range, check_tensor
from cvops.registry.tensors import Outline

_MAX_CHANNELS = 2**24


def _check(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    groups: int,
    symmetric: bool,
    owners: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
) -> None:
    rows, taps = check_table(table)
    check_range("groups", groups, 1, _MAX_CHANNELS)
    _, width, outputs = check_tensor(
        "weight", weight, FLOAT_DTYPES, "K, I / groups, O", taps, None, None
    )
    dtypes, sources = (weight.dtype,), rows if symmetric or owners is not None else None
    count, inputs = check_tensor("features", features, dtypes, "N, I", sources, width * groups)
    check_numbering("features", count)
    check_range("I, the channels of features,", inputs, 0, _MAX_CHANNELS)
    check_range("O, the last axis of weight,", outputs, 0, _MAX_CHANNELS)
    if outputs % groups:
        raise ValueError(f"weight has {outputs} outputs; expected a multiple of groups={groups}")
    if bias is not None:
        check_tensor("bias", bias, dtypes, "O", outputs)
    if owners is not None:
        check_tensor("owners", owners, (torch.int32,), "N", rows)
    if (indices is None) != (expected_indices is None):
        raise ValueError("one of indices and expected_indices is None; expected both or neither")
    if indices is not None and expected_indices is not None:
        integers, axes = (torch.int32, torch.int64), "N, 1 + axes"
        shape = check_tensor("indices", indices, integers, axes, count, None)
        check_tensor("expected_indices", expected_indices, integers, axes, *shape)


def _saved(
    needs: list[bool],
    result: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    groups: int,
    symmetric: bool,
    owners: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
) -> tuple[Any, ...]:
    """Saves only the indices' shapes, since a model may edit them in place before the backward."""
    outlines = (x if x is None else Outline(x) for x in (indices, expected_indices))
    kept = linear_in_first(needs, result, features, weight, bias, table, groups, symmetric, owners)
    return *kept, *outlines


# This is sparse_conv_on_sites of _moving.py with the channels in `groups` equal runs. `weight` is
# (K, I / groups, O), and the outputs of each run read only the inputs of the same run.
sparse_grouped_conv = Operator(
    "sparse_grouped_conv",
    "Tensor features, Tensor weight, Tensor? bias, Tensor table, int groups, bool symmetric, "
    "Tensor? owners, Tensor? indices, Tensor? expected_indices",
    differentiable=("features", "weight", "bias"),
    check=_check,
    output=lambda *, features, weight, table: features.new_empty(table.shape[0], weight.shape[2]),
    autocast=("features", "weight", "bias"),
    saves=_saved,
    multiply_adds=lambda *, weight, table: table.shape[0] * weight.numel(),
)


def pointwise(features: Tensor, matrices: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """Applies a layer of one tap, whose `matrices` are (1, I / groups, O), to each row."""
    if groups == 1:
        return torch.nn.functional.linear(features, matrices[0].T, bias)
    table = torch.arange(features.shape[0], dtype=torch.int32, device=features.device)[:, None]
    return sparse_grouped_conv(features, matrices, bias, table, groups, True, None, None, None)
