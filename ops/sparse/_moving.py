"""The differentiable operators that convolve and pool features by the rulebooks of _tables.py."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.ops.core._arguments import linear_in_first
from cvops.ops.points._clouds import check_numbering
from cvops.ops.sparse._tables import SITES, Ints, check_coordinates, check_sites, check_table
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_range, check_tensor
from cvops.registry.tensors import Outline

_MAX_CHANNELS = 2**24
_CONVOLUTION = (
    "Tensor features, Tensor weight, Tensor? bias, Tensor table, Tensor? order, bool symmetric"
)


def _check_features(features: Tensor, rows: Any = None) -> int:
    count, channels = check_tensor("features", features, FLOAT_DTYPES, "N, C", rows, None)
    check_numbering("features", count)
    return channels


def _check_convolution(
    features: Tensor, weight: Tensor, bias: Any, table: Tensor, order: Any, symmetric: bool
) -> None:
    rows, taps = check_table(table)
    inputs, dtypes = _check_features(features, rows if symmetric else None), (features.dtype,)
    outputs = check_tensor("weight", weight, dtypes, "K, I, O", taps, inputs, None)[2]
    check_range("I, the channels of features,", inputs, 0, _MAX_CHANNELS)
    check_range("O, the last axis of weight,", outputs, 0, _MAX_CHANNELS)
    if bias is not None:
        check_tensor("bias", bias, dtypes, "O", outputs)
    if order is not None:
        check_tensor("order", order, (torch.int32,), "M", rows)


def _check_convolution_on_sites(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    owners: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
) -> None:
    _check_convolution(features, weight, bias, table, order, symmetric)
    if owners is not None:
        _check_features(features, table.shape[0])
        check_tensor("owners", owners, (torch.int32,), "N", table.shape[0])
    if (indices is None) != (expected_indices is None):
        raise ValueError("one of indices and expected_indices is None; expected both or neither")
    if indices is not None and expected_indices is not None:
        dtypes, axes = (torch.int32, torch.int64), "N, 1 + axes"
        shape = check_tensor("indices", indices, dtypes, axes, features.shape[0], None)
        check_tensor("expected_indices", expected_indices, dtypes, axes, *shape)


def _saved_on_sites(
    needs: list[bool],
    result: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    owners: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
) -> tuple[Any, ...]:
    """Saves only the indices' shapes, since a model may edit them in place before the backward."""
    outlines = (x if x is None else Outline(x) for x in (indices, expected_indices))
    kept = linear_in_first(needs, result, features, weight, bias, table, order, symmetric, owners)
    return *kept, *outlines


def _convolved(*, features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    return features.new_empty(table.shape[0], weight.shape[2])


def _multiply_adds(*, weight: Tensor, table: Tensor) -> int:
    return table.shape[0] * weight.numel()


def _pooled(features: Tensor, table: Tensor) -> Tensor:
    return features.new_empty(table.shape[0], features.shape[1])


def _check_pooling(features: Tensor, table: Tensor) -> None:
    _check_features(features)
    check_table(table)


def _check_dense(
    features: Tensor, indices: Tensor, batch_size: int, spatial_shape: Ints, channels_first: bool
) -> None:
    check_sites(indices, batch_size, spatial_shape)
    _check_features(features, indices.shape[0])


def _grid(
    *, features: Tensor, batch_size: int, spatial_shape: Ints, channels_first: bool
) -> Tensor:
    channels = features.shape[1]
    return features.new_empty(
        batch_size, *((channels, *spatial_shape) if channels_first else (*spatial_shape, channels))
    )


_convolution = partial(
    Operator,
    differentiable=("features", "weight", "bias"),
    output=_convolved,
    autocast=("features", "weight", "bias"),
    multiply_adds=_multiply_adds,
)

# Each output row is the bias plus the sum over taps of `features[table[row, tap]] @ weight[tap]`.
# No tap may read a row twice. An entry below -1 makes its output row NaN. `order` comes from
# sparse_order. `symmetric` promises that mirroring the taps reverses the rulebook, as it does for a
# submanifold kernel with odd sides.
sparse_conv = _convolution(
    "sparse_conv", _CONVOLUTION, check=_check_convolution, saves=linear_in_first
)
# This is sparse_conv for two cases that the host cannot rule out without synchronising:
# - Rows may share a site. `owners` is then given, and the rulebook is sparse_neighbour_map's.
# - The rulebook was built for `expected_indices`, and may be stale. If `indices` differ from those,
#   the whole result is NaN.
sparse_conv_on_sites = _convolution(
    "sparse_conv_on_sites",
    f"{_CONVOLUTION}, Tensor? owners, Tensor? indices, Tensor? expected_indices",
    check=_check_convolution_on_sites,
    saves=_saved_on_sites,
)
# Each output is the maximum of its inputs, or 0 if it has none. A NaN among them, or an entry below
# -1, gives NaN. The gradient goes to every finite input that equals the maximum, and to every NaN.
# No tap may read a row twice.
sparse_maximum = Operator(
    "sparse_maximum",
    "Tensor features, Tensor table",
    differentiable=("features",),
    check=_check_pooling,
    output=_pooled,
)
# This is sparse_maximum with a floor of 0, which is how mmcv and spconv pool.
sparse_max_pool = Operator(
    "sparse_max_pool",
    "Tensor features, Tensor table",
    differentiable=("features",),
    check=_check_pooling,
    output=_pooled,
)
# Each cell of the result is the sum of its rows. A row out of range makes the nearest cell NaN.
sparse_to_dense = Operator(
    "sparse_to_dense",
    f"Tensor features, {SITES}, bool channels_first",
    differentiable=("features",),
    check=_check_dense,
    check_values=lambda features, indices, batch_size, spatial_shape, channels_first: (
        check_coordinates(indices, batch_size, spatial_shape)
    ),
    output=_grid,
    saves=("indices",),
)
