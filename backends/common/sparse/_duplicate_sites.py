"""Adding up the rows that share a site, where cuda/sparse/shared_sites.cuh does not."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.points.rows import scatter_reduce
from cvops.backends.common.sparse.rulebook import is_owner


def kernel_sums_duplicates(rows: Tensor) -> bool:
    """The CUDA kernels add by atomics, in twice the rows' width."""
    return rows.is_cuda and rows.itemsize < 8 and not torch.are_deterministic_algorithms_enabled()


def may_have_duplicates(owners: Tensor) -> bool:
    """On a GPU, to find out would synchronise."""
    return not (owners.is_cpu and is_owner(owners).all())


def sums_by_site(rows: Tensor, owners: Tensor) -> Tensor:
    """Each owner's row is the sum over its site, and the other rows are zeros."""
    return scatter_reduce(rows, owners, len(rows), None, "sum", is_wide=True).to(rows.dtype)
