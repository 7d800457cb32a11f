"""Convolution and pooling over `sparse_ops.get_indice_pairs`' lists."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.sparse._moving import sparse_conv, sparse_max_pool
from cvops.registry.checks import INTEGER_DTYPES, check_tensor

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


def _table(pairs: Tensor, counts: Tensor, rows: int) -> Tensor:
    taps, _, length = check_tensor("indice_pairs", pairs, INTEGER_DTYPES, "K, 2, N", None, 2, None)
    check_tensor("indice_pair_num", counts, INTEGER_DTYPES, "K", taps)
    inputs, outputs = pairs.permute(1, 2, 0)
    is_listed = torch.arange(length, device=pairs.device)[:, None] < counts.to(pairs.device)
    places = torch.where(
        is_listed & (inputs >= 0) & (outputs >= 0) & (outputs < rows), outputs, rows
    )
    return pairs.new_full((rows + 1, taps), -1).scatter_(0, places.long(), inputs)[:rows].int()


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
) -> Tensor:
    table = _table(indice_pairs, indice_pair_num, num_activate_out)
    return sparse_conv(features, filters.flatten(0, -3), None, table, None, False)


def indice_inverse_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
) -> Tensor:
    return indice_conv(features, filters, indice_pairs.flip(1), indice_pair_num, num_activate_out)


def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    return sparse_max_pool(features, _table(indice_pairs, indice_pair_num, num_activate_out))


indice_subm_conv = indice_conv
SparseConvFunction = SubMConvFunction = function_form(indice_conv)
SparseInverseConvFunction = function_form(indice_inverse_conv)
SparseMaxPoolFunction = function_form(indice_maxpool)
