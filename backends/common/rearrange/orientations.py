"""The launchers of `active_rotated_filter` (S2ANet)."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_indices,
    as_portable,
    double_backward_of_linear,
    launch,
    register,
)


def _launch_rotation(filters: Tensor, indices: Tensor, rotated: Tensor, backward: bool) -> None:
    """Fills `rotated` from `filters`, or in the backward pass `filters` from `rotated`."""
    outputs, inputs, taps = *filters.shape[:2], math.prod(filters.shape[2:])
    copies = rotated.view(outputs, indices.shape[3], inputs, taps)
    launch("active_rotated_filter", filters, as_indices(indices), copies, is_backward=backward)


def _filter(input: Tensor, indices: Tensor) -> Tensor:
    filters, (outputs, inputs, count, *kernel) = as_portable(input), input.shape
    rotated = new_output(filters, (outputs * indices.shape[3], inputs * count, *kernel))
    _launch_rotation(filters, indices, rotated, False)
    return rotated.to(input.dtype)


def _filter_backward(grad: Tensor, input: Tensor, indices: Tensor, _: Any) -> list[Tensor]:
    rotated = as_portable(grad)
    filters = new_output(rotated, input.shape)
    _launch_rotation(filters, indices, rotated, True)
    return [filters]


def _refuse_filter(input: Tensor, indices: Tensor) -> str | None:
    counts = math.prod(input.shape[1:]), input.shape[0] * indices.shape[3], indices.numel()
    # This avoids `len`, which would tie a compiled graph to one size, and `max`, which would tie it
    # to the order of the counts.
    if any(count >= 2**28 for count in counts):
        return "it takes fewer than 2^28 weights a filter, copies or indices"
    return None


register(
    "active_rotated_filter",
    _filter,
    _filter_backward,
    _refuse_filter,
    double_backward=double_backward_of_linear(_filter),
)
