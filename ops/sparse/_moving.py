"""The ops that move features by the tables of _tables.py, in which a tap reads no row twice."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.ops.core._arguments import linear_in_first
from cvops.ops.points._clouds import check_numbering
from cvops.ops.sparse._tables import SITES, Ints, check_coordinates, check_sites, check_table
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_range, check_tensor

_MOST_CHANNELS, _LONGEST_DENSE_SIDE = 2**24, 2**24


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
    check_range("I, the channels of features,", inputs, 0, _MOST_CHANNELS)
    check_range("O, the last axis of weight,", outputs, 0, _MOST_CHANNELS)
    if bias is not None:
        check_tensor("bias", bias, dtypes, "O", outputs)
    if order is not None:
        check_tensor("order", order, (torch.int32,), "M", rows)


def _check_pooling(features: Tensor, table: Tensor) -> None:
    _check_features(features)
    check_table(table)


def _check_dense(features: Tensor, indices: Tensor, batch_size: int, shape: Ints, _: bool) -> None:
    check_sites(indices, batch_size, shape, _LONGEST_DENSE_SIDE)
    _check_features(features, indices.shape[0])


def _grid(
    features: Tensor, _: Tensor, batch_size: int, shape: Ints, channels_first: bool
) -> Tensor:
    channels = features.shape[1]
    return features.new_empty(
        batch_size, *((channels, *shape) if channels_first else (*shape, channels))
    )


# An entry below -1 makes its row NaN. `order` is sparse_order's. `symmetric` says that the table
# is its own reverse with the taps mirrored, as an odd submanifold kernel's is.
sparse_conv = Operator(
    "sparse_conv",
    "Tensor features, Tensor weight, Tensor? bias, Tensor table, Tensor? order, bool symmetric",
    differentiable=("features", "weight", "bias"),
    check=_check_convolution,
    output=lambda features, weight, _, table, *__: features.new_empty(
        table.shape[0], weight.shape[2]
    ),
    autocast=("features", "weight", "bias"),
    saves=linear_in_first,
    multiply_adds=lambda _, weight, __, table, *___: table.shape[0] * weight.numel(),
)
# At least 0, and NaN is passed over. Every finite input that equals it has its gradient.
sparse_max_pool = Operator(
    "sparse_max_pool",
    "Tensor features, Tensor table",
    differentiable=("features",),
    check=_check_pooling,
    output=lambda features, table: features.new_empty(table.shape[0], features.shape[1]),
)
sparse_to_dense = Operator(
    "sparse_to_dense",
    f"Tensor features, {SITES}, bool channels_first",
    differentiable=("features",),
    check=_check_dense,
    check_values=lambda _, *sites: check_coordinates(*sites),
    output=_grid,
    saves=("indices",),
)
