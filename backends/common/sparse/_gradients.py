"""What the backward passes of grouped and ungrouped sparse convolution share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.native import as_portable
from cvops.backends.common.points.rows import sum_rows
from cvops.backends.common.sparse.rulebook import reverse_rulebook


def _kernel_sums_duplicates(rows: Tensor) -> bool:
    """Whether cuda/sparse/duplicate_sites.cuh can sum the rows of duplicate sites.

    It uses atomics on a dtype twice as wide as the rows', which rules out float64 and
    deterministic mode.
    """
    return rows.is_cuda and rows.itemsize < 8 and not torch.are_deterministic_algorithms_enabled()


def gradient_operands(
    grad: Tensor, features: Tensor, table: Tensor, symmetric: bool, owners: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the rows, rulebook and owners with which a convolution gives the features' gradient.

    That convolution has the transposed weights. A symmetric rulebook is its own reverse once the
    taps are mirrored, so it is used as it is. The rows start with those of `grad`.
    """
    if symmetric and (owners is None or _kernel_sums_duplicates(grad)):
        return grad, table, owners
    if owners is not None:
        rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
        is_owner = owners == rows
        if not (owners.is_cpu and is_owner.all()):  # Looking would synchronise a GPU.
            # Every row at a neighbouring site read the owner, so the owner must gather that site's
            # summed gradient. Those sums are appended to `grad`. At the centre tap each row read
            # itself, so that entry still names a plain row.
            is_centre = table == rows[:, None]
            by_site = table.where(is_owner[:, None] & ~is_centre, -1)
            by_site = by_site if symmetric else reverse_rulebook(by_site, features)
            by_site = by_site + len(table) * (by_site >= 0).int()
            grad = as_portable(grad)
            sums = sum_rows(grad, owners, len(grad), is_wide=True)
            return (
                torch.cat([grad, sums.to(grad.dtype)]),
                rows[:, None].where(is_centre, by_site),
                None,
            )
    return grad, table if symmetric else reverse_rulebook(table, features), None


def double_backward_of(
    convolve: Callable[..., Tensor], backward: Callable[..., list[Tensor | None]]
) -> Callable[..., list[Tensor | None] | None]:
    """The op is linear in the features and in the weight, so a cotangent stands in for each."""

    def double_backward(
        *,
        cotangents: Sequence[Any],
        grad: Tensor,
        features: Tensor,
        weight: Tensor,
        table: Tensor,
        symmetric: bool,
        needs: Sequence[bool],
        owners: Tensor | None = None,
        order: Tensor | None = None,
        outputs_first: bool = False,
        groups: int | None = None,
    ) -> list[Tensor | None] | None:
        features_cotangent, weight_cotangent, bias_cotangent = cotangents
        if grad.itemsize == 2:  # Decline, as 16-bit terms would be rounded before they are added.
            return None
        wanted = (
            needs[1] and weight_cotangent is not None,
            needs[2] and features_cotangent is not None,
            False,
        )
        rows = features if features_cotangent is None else features_cotangent
        matrices = weight if weight_cotangent is None else weight_cotangent
        options: dict[str, Any] = {"table": table, "symmetric": symmetric}
        options |= (
            {"groups": groups} if groups else {"order": order, "outputs_first": outputs_first}
        )
        gradients = backward(
            grad=grad, features=rows, weight=matrices, needs=wanted, owners=owners, **options
        )
        if not needs[0]:
            return [None, *gradients]
        total = grad.new_zeros(grad.shape)
        for rows, matrices in (features_cotangent, weight), (features, weight_cotangent):
            if rows is not None and matrices is not None:
                total += convolve(rows, matrices, None, **options)
        return [total if bias_cotangent is None else total + bias_cotangent, *gradients]

    return double_backward
