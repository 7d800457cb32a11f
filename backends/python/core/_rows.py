"""Weighted sums of a table's rows, which is what every op that interpolates comes down to.

A bag is the set of entries that make up one row of the result, as in `embedding_bag`. An entry has
a row's index and a weight. Three products relate the table, the weights and the bags' vectors, and
the derivatives of each are the other two:

    _gather     vectors[b]    = the sum over k of weights[b, k] * table[index[b, k]]
    _scatter    table[r]      = the sum of weights[b, k] * vectors[b], wherever index[b, k] is r
    _dots       weights[b, k] = the dot product of table[index[b, k]] and vectors[b]

None of them holds all the gathered rows at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python.core._chunks import chunk_size
from cvops.backends.python.core._fused import Fused
from cvops.registry.tensors import can_read, reshaped
from cvops.registry.torch_internals import embedding_bag_dots, untraced

# Where rows have to be gathered or scaled, a CPU holds this many of their elements at once.
_CHUNK = 2**20
# The kernel for dot products counts its threads in 32 bits, so it gets about this many entries.
_MOST_ENTRIES = 2**24
# Entries that are left out go to rows of zeros after the table. There are many such rows, since a
# GPU would queue all the additions to a single one.
_SPARE_ROWS = 256
# More samples than this are summed in parts, because adding them one by one would lose digits.
_MOST_SAMPLES = 128
# The entries of one row of the table are added up in pieces of this length.
_PIECE = 256
# A GPU's kernels for bags give a row at least a warp. So rows of fewer channels than these are
# better left unsorted, and multiplied column by column.
_NARROW_FOR_SORTING, _NARROW_FOR_DOTS = 32, 128
# A bag with this many elements is worth a matrix product of its own.
_LARGE_BAG = 1024


def index_dtype(rows: Any) -> torch.dtype:
    """Returns a dtype for indices into so many rows. A symbolic size is never compared."""
    return torch.int32 if isinstance(rows, int) and rows < 2**30 else torch.int64


def weighted_rows(table: Tensor, index: Tensor, weights: Tensor, keep: Tensor) -> Tensor:
    """Sums weighted rows of a table (R, C) into (..., C).

    The index and the weights are (..., samples, corners), and the number of corners is no symbolic
    size. An entry that `keep` leaves out reads zeros and never NaN, whatever its index.
    """
    index = _or_spare(index, keep, table.shape[0], 2)
    if not can_read(index) or (samples := index.shape[-2]) <= _MOST_SAMPLES:
        return _weighted_rows(table, weights, index)
    parts = -(-samples // _MOST_SAMPLES)
    padding, shape = (0, 0, 0, -samples % parts), (parts, -(-samples // parts))
    index, weights = F.pad(index, padding, value=len(table)), F.pad(weights, padding)
    return _weighted_rows(table, weights.unflatten(-2, shape), index.unflatten(-2, shape)).sum(-2)


def row_dots(table: Tensor, index: Tensor, vectors: Tensor, keep: Tensor) -> Tensor:
    """Multiplies each vector (B, C) by the rows (B, K) of a table, or by zeros where not kept."""
    return _row_dots(table, vectors, _or_spare(index, keep, table.shape[0], 1))


def _spare_rows(tensor: Tensor) -> int:
    return 1 if tensor.is_cpu else _SPARE_ROWS


def _or_spare(index: Tensor, keep: Tensor, rows: int, axes_of_bag: int) -> Tensor:
    if index.is_cpu or not can_read(index):
        return torch.where(keep, index, rows)
    shape = index.shape[:-axes_of_bag]
    bags = torch.arange(shape.numel(), dtype=index.dtype, device=index.device)
    return torch.where(keep, index, (bags % _SPARE_ROWS + rows).view(*shape, *[1] * axes_of_bag))


def _padded(table: Tensor) -> Tensor:
    return torch.cat([table, table.new_zeros(_spare_rows(table), table.shape[1])])


def gathered(table: Tensor, index: Tensor) -> Tensor:
    """Returns `table[index]`, with a gradient that sums in a fixed order on any device."""
    # On CUDA the gradient of `embedding` writes out of bounds if there are no channels.
    return F.embedding(index, table) if table.shape[1] else table[index]


# ---- The definitions


def _plain_sums(table: Tensor, weights: Tensor, index: Tensor) -> Tensor:
    """Takes one corner at a time, so that an exported graph holds fewer rows."""
    with untraced():
        corners = int(index.shape[-1])
    table, samples = _padded(table), table.new_zeros(())
    for i in range(corners):
        samples = samples + gathered(table, index[..., i]) * weights[..., i : i + 1]
    # The axis is positive, since onnxruntime does not reduce a negative axis of an empty tensor.
    return samples.sum(index.dim() - 2)


def _plain_dots(table: Tensor, vectors: Tensor, index: Tensor) -> Tensor:
    return (gathered(_padded(table), index) * vectors[:, None]).sum(2)


# ---- The three products, with an index (B, K)


@cache
def _has_embedding_bag(device: torch.device) -> bool:
    """Some devices lack the operator or its gradient, as MPS does in older releases of torch."""
    table = torch.ones(1, 1, dtype=torch.float32, device=device)
    index = torch.zeros(1, 1, dtype=torch.int32, device=device)
    try:
        F.embedding_bag(index, table, mode="sum", per_sample_weights=table)
        embedding_bag_dots(table, index, table)
    except NotImplementedError:
        return False
    return True


def _chunks(entries: int, index: Tensor, *rest: Tensor) -> list[list[Tensor]]:
    """Splits the tensors alike into equal runs of whole bags, with about so many entries."""
    tensors, count = [x.contiguous() for x in (index, *rest)], -(-index.numel() // max(1, entries))
    if count == 1:
        return [tensors]
    bags = -(-len(index) // count)
    return [[x[first : first + bags] for x in tensors] for first in range(0, len(index), bags)]


def _entries_held(rows: Tensor) -> int:
    return chunk_size(_CHUNK, rows, 8) // rows.shape[1]


def _is_large(index: Tensor, rows: Tensor) -> bool:
    """Returns whether an accelerator spends more time on a product's work than on its launches."""
    return not rows.is_cpu and index.numel() > 8 * _entries_held(rows)


def _by_chunks(function: Callable[..., Tensor], entries: int, *tensors: Tensor) -> Tensor:
    results = [function(*chunk) for chunk in _chunks(entries, *tensors)]
    return torch.cat(results) if len(results) > 1 else results[0]


def _gather(table: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    table = _padded(table)

    def fused(index: Tensor, weights: Tensor) -> Tensor:
        return F.embedding_bag(index, table, mode="sum", per_sample_weights=weights)

    def plain(index: Tensor, weights: Tensor) -> Tensor:
        return F.embedding(index, table).mul_(weights[..., None]).sum(1)

    if _has_embedding_bag(table.device):
        return _by_chunks(fused, _MOST_ENTRIES, index, weights)
    return _by_chunks(plain, _entries_held(table), index, weights)


def _dots(table: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    is_narrow = table.shape[1] < _NARROW_FOR_DOTS and _is_large(index, table)
    if is_narrow or not _has_embedding_bag(table.device):
        by_columns = partial(_dots_by_columns, _padded(table).T.contiguous())
        return _by_chunks(by_columns, _entries_held(table), index, vectors)
    table = _padded(table)

    def fused(index: Tensor, vectors: Tensor) -> Tensor:
        return reshaped(embedding_bag_dots(table, index, vectors), index.shape)

    return _by_chunks(fused, _MOST_ENTRIES, index, vectors)


def _dots_by_columns(columns: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    """Gathers (C, B, K) from the transposed table, so that no sum runs along a short last axis."""
    picked = columns.index_select(1, index.flatten()).view(-1, *index.shape)
    # A batched product reads them only once, but would waste most of its threads on a small bag.
    if len(columns) * index.shape[1] >= _LARGE_BAG:
        return reshaped(torch.bmm(picked.permute(1, 2, 0), vectors[..., None]), index.shape)
    return picked.mul_(vectors.T[..., None]).sum(0)


def _scatter(rows: int, index: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    is_crowded = index.numel() >= 4 * rows and vectors.shape[1] >= _NARROW_FOR_SORTING
    if is_crowded and _is_large(index, vectors) and _has_embedding_bag(index.device):
        chunks = _chunks(2 * _MOST_ENTRIES, index, weights, vectors)
        return reduce(Tensor.add_, (_scatter_by_sorting(rows, *chunk) for chunk in chunks))
    padded_rows = rows + _spare_rows(vectors)
    if index.numel() <= _entries_held(vectors):
        # This sums in a fixed order on a GPU too, as `gradcheck` expects of a small call.
        products = weights[..., None] * vectors[:, None]
        backward = torch.ops.aten.embedding_dense_backward
        return backward(products, index, padded_rows, -1, False)[:rows]
    table = vectors.new_zeros(padded_rows, vectors.shape[1])
    for i, w, v in _chunks(_entries_held(table), index, weights[..., None], vectors[:, None]):
        table.index_add_(0, i.flatten(), (w * v).flatten(0, 1))
    return table[:rows]


def _scatter_by_sorting(rows: int, index: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    """Sorts the entries by row, which makes each row a bag of vectors.

    A bag is summed one entry after another, so a row that many entries name is cut into pieces.
    """
    arange = partial(torch.arange, device=index.device)
    keys, order = index.flatten().sort(stable=True)
    numbers = arange(rows + _spare_rows(vectors), dtype=keys.dtype)
    starts = torch.searchsorted(keys, numbers)
    pieces = torch.cat([starts, arange(0, len(keys), _PIECE)]).sort()[0]
    weights = weights.flatten()[order]
    bags = order.div_(index.shape[1], rounding_mode="trunc")
    sums = F.embedding_bag(bags, vectors, pieces, mode="sum", per_sample_weights=weights)
    first_pieces = numbers + (starts + (_PIECE - 1)) // _PIECE
    return F.embedding_bag(arange(len(pieces)), sums, first_pieces, mode="sum")[:rows]


# ---- The eager forms


def _sums(table: Tensor, weights: Tensor, index: Tensor) -> Tensor:
    bags = index.shape[:-2]
    sums = _gather(table, index.reshape(bags.numel(), -1), weights.reshape(bags.numel(), -1))
    return reshaped(sums, (*bags, table.shape[1]))


def _sums_backward(
    grad: Tensor, needs: Sequence[bool], table: Tensor, weights: Tensor, index: Tensor
) -> list[Tensor | None]:
    grad = grad.contiguous().view(-1, table.shape[1])
    index = index.reshape(len(grad), -1)
    steps = {
        0: lambda: _scatter(len(table), index, weights.reshape(index.shape), grad),
        1: lambda: _dots(table, index, grad).view(weights.shape),
    }
    # With the dot products first, their padded table is gone before the table's gradient is made.
    # In a large call they come last, so that the host can launch their chunks during the scatter.
    order = (0, 1) if _is_large(index, grad) else (1, 0)
    gradients = {i: steps[i]() for i in order if needs[i]}
    return [gradients.get(0), gradients.get(1)]


def _dots_backward(
    grad: Tensor, needs: Sequence[bool], table: Tensor, vectors: Tensor, index: Tensor
) -> list[Tensor | None]:
    return [
        _scatter(len(table), index, grad, vectors) if needs[0] else None,
        _gather(table, index, grad) if needs[1] else None,
    ]


_weighted_rows = Fused(_plain_sums, _sums, _sums_backward, is_linear=True)
_row_dots = Fused(
    _plain_dots, lambda table, vectors, index: _dots(table, index, vectors), _dots_backward, True
)
