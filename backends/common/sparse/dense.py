"""Launchers that turn a sparse tensor into a dense one, and the backward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_indices,
    double_backward_of_linear,
    launch,
    planned,
    register,
)

_to_dense = planned("sparse_to_dense")


def _from_dense(
    grad: Tensor,
    features: Tensor,
    indices: Tensor,
    batch: int,
    shape: Sequence[int],
    channels_first: bool,
    needs: Sequence[bool],
) -> list[Tensor]:
    rows, channels = new_output(features, features.shape), features.shape[1]
    if channels_first:
        cells = grad.reshape(batch, channels, math.prod(shape))
    else:
        cells = grad.reshape(batch, math.prod(shape), channels).mT
    launch("copy_sparse_cells", rows, as_indices(indices), None, cells, batch=batch, shape=shape)
    return [rows]


register(
    "sparse_to_dense", _to_dense, _from_dense, double_backward=double_backward_of_linear(_to_dense)
)
