"""torch_scatter's reductions by a sorted index (COO) or by offsets (CSR), and their inverses.

They work along the last axis of the index or of the offsets. Unlike `scatter_mean`, their mean of
integers is rounded towards zero.
"""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.compat._adapters.points.torch_scatter.indices import (
    Grouped,
    broadcast,
    by_index,
    by_offsets,
)
from cvops.compat._adapters.points.torch_scatter.scatter import (
    group_sizes,
    scatter,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_sum,
)

__all__ = [
    "gather_coo",
    "gather_csr",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; expected {tuple(result.shape)}")
    return result if out is None else out.copy_(result)


def _check_reduce(function: str, reduce: str) -> None:
    if reduce not in ("sum", "add", "mean", "min", "max"):
        raise ValueError(f"{function}: reduce is {reduce!r}; expected sum, add, mean, min or max")


# ---- By a sorted index


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scatter_sum(src, index, index.dim() - 1, out, dim_size)


segment_add_coo = segment_sum_coo


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    dim = index.dim() - 1
    if src.is_floating_point():
        return scatter_mean(src, index, dim, out, dim_size)
    sums = scatter_sum(src, index, dim, out, dim_size)
    return sums.div_(group_sizes(src, index, dim, sums.shape[dim]), rounding_mode="trunc")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_min(src, index, index.dim() - 1, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_max(src, index, index.dim() - 1, out, dim_size)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    _check_reduce("segment_coo", reduce)
    if reduce == "mean":
        return segment_mean_coo(src, index, out, dim_size)
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    dim = index.dim() - 1
    if dim == 0:
        return _into(out, src.index_select(0, index))
    rows = index.reshape(*index.shape, *[1] * (src.dim() - index.dim()))
    return _into(out, src.gather(dim, rows.expand(*src.shape[:dim], -1, *src.shape[dim + 1 :])))


# ---- By offsets


def _with_an_entry(indptr: Tensor) -> Tensor:
    """torch_scatter takes an `indptr` with no entries to mean no segments."""
    return indptr if indptr.shape[-1] else indptr.new_zeros(*indptr.shape[:-1], 1)


def _index_of(indptr: Tensor, length: int) -> Tensor:
    """Returns the segment of each row, or -1 for a row in none."""
    rows = torch.arange(length, device=indptr.device).repeat(*indptr.shape[:-1], 1)
    index = torch.searchsorted(indptr.contiguous(), rows, right=True) - 1
    return torch.where(index < indptr.shape[-1] - 1, index, -1)


def _segmented(src: Tensor, indptr: Tensor) -> Grouped:
    indptr, dim = _with_an_entry(indptr), indptr.dim() - 1
    if indptr.numel() == indptr.shape[-1]:
        return by_offsets(src, indptr.flatten(), dim)
    return by_index(src, _index_of(indptr, src.shape[dim]), dim, indptr.shape[-1] - 1)


def _extreme(src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Tensor]:
    grouped = _segmented(src, indptr)
    return _into(out, grouped.reduced(reduce)), grouped.positions(reduce)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _into(out, _segmented(src, indptr).reduced("sum"))


segment_add_csr = segment_sum_csr


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    if src.is_floating_point():
        return _into(out, _segmented(src, indptr).reduced("mean"))
    sums, sizes = _segmented(src, indptr).reduced("sum"), _with_an_entry(indptr).diff().clamp(min=1)
    return _into(out, sums.div_(broadcast(sizes, sums, indptr.dim() - 1), rounding_mode="trunc"))


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, "min")


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extreme(src, indptr, out, "max")


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    _check_reduce("segment_csr", reduce)
    if reduce == "mean":
        return segment_mean_csr(src, indptr, out)
    return _into(out, _segmented(src, indptr).reduced("sum" if reduce == "add" else reduce))


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """A row in no segment keeps its value in `out`, and is otherwise 0."""
    indptr, dim = _with_an_entry(indptr), indptr.dim() - 1
    if src.shape[dim] == 0:
        return src.clone() if out is None else out
    if src.shape[dim] != indptr.shape[-1] - 1:
        raise ValueError(
            f"gather_csr: src has {src.shape[dim]} rows; expected one for each of the "
            f"{indptr.shape[-1] - 1} segments"
        )
    index = _index_of(indptr, int(indptr.flatten()[-1]) if out is None else out.shape[dim])
    rows = gather_coo(src, index.clamp(min=0))
    return _into(
        out, torch.where(broadcast(index >= 0, rows, dim), rows, 0 if out is None else out)
    )
