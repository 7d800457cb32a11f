"""Convolution and pooling by a rulebook in mmcv's format, from `sparse_ops.get_indice_pairs`."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points._rows import gather_rows, reduce_rows
from cvops.ops.segments.reduce import scatter_reduce
from cvops.ops.sparse._moving import sparse_conv, sparse_maximum
from cvops.ops.sparse._sum_pool import sparse_sum_pool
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


def _pair_rows(pairs: Tensor, counts: Tensor, sources: int, rows: int) -> tuple[Tensor, Tensor]:
    """Returns the input and the output row of each pair, each (N, K), with -1 for padding."""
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


def _scattered(values: Tensor, targets: Tensor, rows: int) -> Tensor:
    spare_row = torch.where(targets < 0, rows, targets)
    return values.new_full((rows + 1, values.shape[1]), -1).scatter_(0, spare_row, values)[:rows]


def _as_rulebook(inputs: Tensor, outputs: Tensor, sources: int, rows: int) -> Tensor | None:
    """Converts the lists to cvops' rulebook, or returns None if a tap may name a row twice.

    A tap does so where rows share a site. In a traced graph the host cannot tell.
    """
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
    """Convolves sparse features by a rulebook in mmcv's format.

    Args:
        features: (N, I).
        filters: `(*kernel_size, I, O)`.
        indice_pairs: (K, 2, N), each tap's input and output rows.
        indice_pair_num: (K,), each tap's number of pairs.
        num_activate_out: the number of output rows, M.

    Returns:
        The output features (M, O).
    """
    sizes, matrices = (features.shape[0], num_activate_out), filters.flatten(0, -3)
    inputs, outputs = _pair_rows(indice_pairs, indice_pair_num, *sizes)
    if (table := _as_rulebook(inputs, outputs, *sizes)) is not None:
        return sparse_conv(features, matrices, None, table, None, False)
    counts = inputs.new_empty(num_activate_out)  # a sum reads only the length of this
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
    """`indice_conv` with the input and output row of each pair exchanged."""
    return indice_conv(features, filters, indice_pairs.flip(1), indice_pair_num, num_activate_out)


def pool_lists(
    maximum: Operator, features: Tensor, pairs: Tensor, counts: Tensor, rows: int
) -> Tensor:
    inputs, outputs = _pair_rows(pairs, counts, features.shape[0], rows)
    if (table := _as_rulebook(inputs, outputs, features.shape[0], rows)) is not None:
        return maximum(features, table)
    # A tap may bring several inputs to one output. So each (output, tap) is first reduced to a row
    # of its own, and then those rows are pooled.
    taps = inputs.shape[1]
    targets = torch.where(outputs < 0, -1, outputs * taps + torch.arange(taps, device=pairs.device))
    table = _scattered(targets, outputs, rows).int()
    pair_features = gather_rows(features, inputs.flatten())
    return maximum(reduce_rows(pair_features, targets.flatten(), table.flatten(), "max"), table)


def average_lists(features: Tensor, pairs: Tensor, counts: Tensor, rows: int) -> Tensor:
    inputs, outputs = _pair_rows(pairs, counts, features.shape[0], rows)
    if (table := _as_rulebook(inputs, outputs, features.shape[0], rows)) is not None:
        return sparse_sum_pool(features, table, True)
    return scatter_reduce(gather_rows(features, inputs.flatten()), outputs.flatten(), "mean", rows)


def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    """Takes each output's maximum over its inputs. The arguments are those of `indice_conv`."""
    return pool_lists(sparse_maximum, features, indice_pairs, indice_pair_num, num_activate_out)


indice_subm_conv = indice_conv
SparseConvFunction = SubMConvFunction = function_form(indice_conv)
SparseInverseConvFunction = function_form(indice_inverse_conv)
SparseMaxPoolFunction = function_form(indice_maxpool)
