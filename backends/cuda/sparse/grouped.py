"""Launchers of grouped sparse convolution on CUDA.

Narrow groups run on the direct kernels, which take a weight as (K, I, G, O) for G groups of I
inputs and O outputs each. Wide groups run on the GEMM, which skips the blocks of zeros.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.backends.common.core.native import launch, working_dtype
from cvops.backends.common.sparse.convolution import (
    as_rows,
    double_backward_of,
    gradient_operands,
    spare_channels,
)
from cvops.backends.common.sparse.plans import cached
from cvops.backends.common.sparse.rulebook import sort_by_tap_mask
from cvops.backends.cuda import backend
from cvops.backends.cuda.sparse import convolution as gemm

# Sorting pays only for this many rows, and only if a row's taps could gather this many bytes.
_FEWEST_ORDERED_ROWS, _FEWEST_ORDERED_BYTES = 2**15, 6000
# A kernel with fewer taps is usually as wide as its stride, so that no two rows share an input.
_FEWEST_OVERLAPPING_TAPS = 9
# The direct kernels fit a group into a warp, and a pair into 32 bits.
_WIDEST_GROUP, _MOST_ENTRIES = 32, 2**30


def _is_narrow(features: Tensor, weight: Tensor, table: Tensor, groups: int) -> bool:
    """Whether the direct kernels can take these groups, and are the faster ones."""
    taps, inputs, outputs = weight.shape
    fewer, more = sorted((inputs, outputs // groups))
    if more > _WIDEST_GROUP or max(features.shape[0], table.shape[0]) * taps > _MOST_ENTRIES:
        return False
    # Tensor cores are so much faster in 16 bits that the GEMM wins sooner there.
    return fewer == 1 or 0 < fewer * more <= 2 * weight.itemsize


def _padded(rows: Tensor) -> Tensor:
    """Returns what `as_rows` does, in less time."""
    if not (spare := spare_channels(rows)):
        return as_rows(rows)
    padded = rows.new_empty(size=(rows.shape[0], rows.shape[1] + spare))
    launch("pad_sparse_rows", rows.contiguous(), padded)
    return padded


def _order_by_taps(table: Tensor) -> Tensor | None:
    rows, taps = table.shape
    return sort_by_tap_mask(table) if rows >= _FEWEST_ORDERED_ROWS and taps > 3 else None


def _row_lists(table: Tensor, in_rows: int) -> Tensor:
    """Returns the rulebook without its empty entries, as row_lists.cuh describes it."""

    def build() -> Tensor:
        lists = table.new_empty(size=(table.shape[0], table.shape[1] // 4 + 1, 4))
        launch("list_sparse_rows", table.contiguous(), lists, in_rows=in_rows)
        return lists

    return cached(table, ("row lists", in_rows), build)


def _order_by_locality(table: Tensor, rows: Tensor, lists: Tensor | None = None) -> Tensor | None:
    """Returns an order of the output rows in which neighbours are adjacent, if that pays."""
    (in_rows, channels), (out_rows, taps) = rows.shape, table.shape
    if out_rows < _FEWEST_ORDERED_ROWS or taps < _FEWEST_OVERLAPPING_TAPS:
        return None
    if taps * channels * rows.itemsize < _FEWEST_ORDERED_BYTES:
        return None

    def build() -> Tensor:
        order = table.new_empty(size=(out_rows,))
        listed = _row_lists(table, in_rows) if lists is None else lists
        launch("order_sparse_rows_by_locality", listed, order, taps=taps, in_rows=in_rows)
        return order

    return cached(table, ("order by locality", in_rows), build)


def _multiply(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    *,
    mirrored: bool = False,
    owners: Tensor | None = None,
    indices: Tensor | None = None,
    expected_indices: Tensor | None = None,
) -> Tensor:
    lists = _row_lists(table, rows.shape[0])
    output = rows.new_empty(size=(table.shape[0], weight.shape[2] * weight.shape[3]))
    optional = bias, _order_by_locality(table, rows, lists), owners, indices, expected_indices
    operands = (x if x is None else x.contiguous() for x in optional)
    launch("sparse_grouped_conv", rows, weight, lists, *operands, output, is_mirrored=mirrored)
    return output


def _convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    groups: int,
    symmetric: bool,
    owners: Tensor | None = None,
    indices: Tensor | None = None,
    expected_indices: Tensor | None = None,
) -> Tensor:
    if not _is_narrow(features, weight, table, groups):
        operands = features, weight, bias, table, _order_by_taps(table), symmetric
        return gemm.convolve(*operands, owners, indices, expected_indices, groups=groups)
    rows, by_group = _padded(features), weight.unflatten(2, (groups, -1))
    return _multiply(
        rows, by_group, bias, table, indices=indices, expected_indices=expected_indices
    )


def _backward(
    *,
    grad: Tensor,
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    groups: int,
    symmetric: bool,
    owners: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    if not _is_narrow(features, weight, table, groups):
        return gemm.backward(
            grad=grad,
            features=features,
            weight=weight,
            table=table,
            order=_order_by_taps(table) if needs[0] else None,
            symmetric=symmetric,
            needs=needs,
            owners=owners,
            groups=groups,
        )
    grad_features = grad_weight = grad_bias = None
    upstream, table, by_group = _padded(grad), table.contiguous(), weight.unflatten(2, (groups, -1))
    if needs[1]:
        rows, grad_weight = _padded(features), weight.new_empty(size=weight.shape)
        grad_bias = grad.new_empty(size=grad.shape[1:]) if needs[2] else None
        operands = rows, upstream, table, _order_by_locality(table, rows)
        launch(
            "sparse_grouped_weight_gradient", *operands, grad_weight.view_as(by_group), grad_bias
        )
    elif needs[2]:
        grad_bias = grad.sum(0, dtype=working_dtype(grad))
    if needs[0]:
        rows, reverse, owners = gradient_operands(upstream, features, table, symmetric, owners)
        transposed = by_group.transpose(1, 3)
        grad_features = _multiply(
            rows, transposed, None, reverse, mirrored=symmetric, owners=owners
        )
    return [grad_features, grad_weight, grad_bias]


backend.register(
    "sparse_grouped_conv",
    _convolve,
    _backward,
    double_backward=double_backward_of(_convolve, _backward),
)
