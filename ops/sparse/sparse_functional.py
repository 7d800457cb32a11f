"""Convolution and pooling over `sparse_ops.get_indice_pairs`' lists."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points._rows import gather_rows, reduce_rows
from cvops.ops.sparse._moving import sparse_conv, sparse_maximum
from cvops.registry import Operator
from cvops.registry.checks import INTEGER_DTYPES, check_tensor
from cvops.registry.tensors import can_read, widened

__all__ = [
    "SparseConvFunction",
    "SparseInverseConvFunction",
    "SparseMaxPoolFunction",
    "SubMConvFunction",
    "indice_conv",
    "indice_inverse_conv",
    "indice_maxpool",
    "indice_subm_conv",
]


def _listed(pairs: Tensor, counts: Tensor, sources: int, rows: int) -> tuple[Tensor, Tensor]:
    """The input and the output row of each pair, as (N, K) each, with -1 where there is none."""
    taps, _, length = check_tensor("indice_pairs", pairs, INTEGER_DTYPES, "K, 2, N", None, 2, None)
    check_tensor("indice_pair_num", counts, INTEGER_DTYPES, "K", taps)
    inputs, outputs = pairs.long().permute(1, 2, 0)
    is_listed = torch.arange(length, device=pairs.device)[:, None] < counts.to(pairs.device)
    is_listed = is_listed & (inputs >= 0) & (outputs >= 0)
    if can_read(pairs) and (is_listed & ((inputs >= sources) | (outputs >= rows))).any():
        raise ValueError(
            f"indice_pairs has a row beyond the {sources} of features, or num_activate_out={rows}"
        )
    return torch.where(is_listed, inputs, -1), torch.where(is_listed, outputs, -1)


def _scattered(values: Tensor, places: Tensor, rows: int) -> Tensor:
    spare_row = torch.where(places < 0, rows, places)
    return values.new_full((rows + 1, values.shape[1]), -1).scatter_(0, spare_row, values)[:rows]


def _table(inputs: Tensor, outputs: Tensor, sources: int, rows: int) -> Tensor | None:
    """None unless each tap is known to name no row twice, as it does where rows share a site."""
    if not can_read(inputs):
        return None
    table, reverse = _scattered(inputs, outputs, rows), _scattered(outputs, inputs, sources)
    kept = torch.minimum((table >= 0).sum(), (reverse >= 0).sum())
    return table.int() if kept == (inputs >= 0).sum() else None


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
) -> Tensor:
    sizes, matrices = (features.shape[0], num_activate_out), filters.flatten(0, -3)
    inputs, outputs = _listed(indice_pairs, indice_pair_num, *sizes)
    if (table := _table(inputs, outputs, *sizes)) is not None:
        return sparse_conv(features, matrices, None, table, None, False)
    counts = inputs.new_empty(num_activate_out)  # of which a sum reads only the length
    total = widened(features.new_zeros(()))
    for tap in range(inputs.shape[1]):
        products = gather_rows(features, inputs[:, tap]) @ matrices[tap]
        total = total + reduce_rows(widened(products), outputs[:, tap], counts, "sum")
    return total.to(products.dtype)


def indice_inverse_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
) -> Tensor:
    return indice_conv(features, filters, indice_pairs.flip(1), indice_pair_num, num_activate_out)


def pool_lists(
    maximum: Operator, features: Tensor, pairs: Tensor, counts: Tensor, rows: int
) -> Tensor:
    inputs, outputs = _listed(pairs, counts, features.shape[0], rows)
    if (table := _table(inputs, outputs, features.shape[0], rows)) is not None:
        return maximum(features, table)
    # Each tap's greatest input becomes a row of its own, and those are pooled.
    taps = inputs.shape[1]
    places = torch.where(outputs < 0, -1, outputs * taps + torch.arange(taps, device=pairs.device))
    table = _scattered(places, outputs, rows).int()
    of_pairs = gather_rows(features, inputs.flatten())
    return maximum(reduce_rows(of_pairs, places.flatten(), table.flatten(), "max"), table)


def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    return pool_lists(sparse_maximum, features, indice_pairs, indice_pair_num, num_activate_out)


indice_subm_conv = indice_conv
SparseConvFunction = SubMConvFunction = function_form(indice_conv)
SparseInverseConvFunction = function_form(indice_inverse_conv)
SparseMaxPoolFunction = function_form(indice_maxpool)
