"""The differentiable operators that convolve and pool features by the rulebooks of _tables.py."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from cvops.ops.core._arguments import linear_in_first
from cvops.ops.points._clouds import check_numbering
from cvops.ops.sparse._tables import SITES, Ints, check_coordinates, check_sites, check_table
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_range, check_tensor

_MAX_CHANNELS = 2**24
_CONVOLUTION = (
    "Tensor features, Tensor weight, Tensor? bias, Tensor table, Tensor? order, bool symmetric"
)
_INDEX_DTYPES = torch.int32, torch.int64


def _check_features(features: Tensor, rows: Any = None) -> int:
    count, channels = check_tensor("features", features, FLOAT_DTYPES, "N, C", rows, None)
    check_numbering("features", count)
    return channels


def _check_convolution(
    features: Tensor, weight: Tensor, bias: Any, table: Tensor, order: Any, symmetric: bool
) -> None:
    taps, inputs, dtypes = check_table(table)[1], _check_features(features), (features.dtype,)
    outputs = check_tensor("weight", weight, dtypes, "K, I, O", taps, inputs, None)[2]
    if bias is not None:
        check_tensor("bias", bias, dtypes, "O", outputs)
    check_layer(features, weight, bias, table, order, symmetric, None, None, None, False)


def _check_weight(
    weight: Tensor, dtypes: tuple[torch.dtype, ...], taps: int, inputs: int, outputs_first: bool
) -> int:
    """Returns the number of output channels."""
    if weight.dtype not in dtypes:
        raise ValueError(f"weight has dtype {weight.dtype}; expected {dtypes[0]}")
    if 3 <= weight.ndim <= 6:
        if outputs_first:
            outputs, *kernel, depth = weight.shape
        else:
            *kernel, depth, outputs = weight.shape
        if depth == inputs and math.prod(kernel) == taps:
            return outputs
    axes = f"O, *kernel, I={inputs}" if outputs_first else f"*kernel, I={inputs}, O"
    raise ValueError(
        f"weight has shape {tuple(weight.shape)}; expected ({axes}) for a kernel of {taps} taps"
    )


def check_layer(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    owners: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
    outputs_first: bool,
) -> tuple[int, int]:
    """Checks the arguments of sparse_conv_on_sites, and returns the shape of its result."""
    rows, taps = check_table(table)
    inputs = _check_features(features, rows if symmetric or owners is not None else None)
    dtypes = FLOAT_DTYPES[:3] if features.itemsize == 2 else (features.dtype,)
    outputs = _check_weight(weight, dtypes, taps, inputs, outputs_first)
    check_range("I, the channels of features,", inputs, 0, _MAX_CHANNELS)
    check_range("O, the output channels of weight,", outputs, 0, _MAX_CHANNELS)
    if bias is not None:
        check_tensor("bias", bias, dtypes, "O", outputs)
    if order is not None:
        check_tensor("order", order, (torch.int32,), "M", rows)
    if owners is not None:
        check_tensor("owners", owners, (torch.int32,), "N", rows)
    if indices is not None and expected_indices is not None:
        axes = "N, 1 + axes"
        shape = check_tensor("indices", indices, _INDEX_DTYPES, axes, features.shape[0], None)
        check_tensor("expected_indices", expected_indices, _INDEX_DTYPES, axes, *shape)
    elif indices is not expected_indices:
        raise ValueError("one of indices and expected_indices is None; expected both or neither")
    return rows, outputs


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
    outputs_first: bool,
) -> tuple[Any, ...]:
    """Leaves out the indices, which change no gradient, and which a model may edit in place."""
    kept = linear_in_first(needs, result, features, weight, bias, table, order, symmetric, owners)
    return *kept, None, None, outputs_first


def convolved(
    *, features: Tensor, weight: Tensor, table: Tensor, outputs_first: bool = False
) -> Tensor:
    return features.new_empty(table.shape[0], weight.shape[0 if outputs_first else -1])


def multiply_adds(*, weight: Tensor, table: Tensor) -> int:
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


# Each output row is the bias plus the sum over taps of `features[table[row, tap]] @ weight[tap]`.
# No tap may read a row twice. An entry below -1 makes its output row NaN. `order` comes from
# sparse_order. `symmetric` promises that mirroring the taps reverses the rulebook, as it does for a
# submanifold kernel with odd sides.
sparse_conv = Operator(
    "sparse_conv",
    _CONVOLUTION,
    differentiable=("features", "weight", "bias"),
    check=_check_convolution,
    output=convolved,
    autocast=("features", "weight", "bias"),
    saves=linear_in_first,
    multiply_adds=multiply_adds,
)
# This is sparse_conv as the layers call it. It takes their parameters as they are stored, which
# spares a view, a cast and their gradients:
# - `weight` is (*kernel, I, O), or with `outputs_first` (O, *kernel, I).
# - Beside 16-bit features, `weight` and `bias` may have another dtype. They are then rounded to the
#   features', as autocast would round them.
# It also allows for two cases that the host cannot rule out without synchronising:
# - Rows may share a site. `owners` is then given, and the rulebook is sparse_neighbour_map's.
# - The rulebook was built for `expected_indices`, and may be stale. If `indices` differ from those,
#   the whole result is NaN.
sparse_conv_on_sites = Operator(
    "sparse_conv_on_sites",
    f"{_CONVOLUTION}, Tensor? owners, Tensor? indices, Tensor? expected_indices, "
    "bool outputs_first",
    differentiable=("features", "weight", "bias"),
    check=check_layer,
    output=convolved,
    autocast=("features",),
    saves=_saved_on_sites,
    multiply_adds=multiply_adds,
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
