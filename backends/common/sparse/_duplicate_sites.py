"""Sums the rows of duplicate sites, where cuda/sparse/duplicate_sites.cuh cannot."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.points.rows import scatter_reduce
from cvops.backends.common.sparse.rulebook import is_owner


def kernel_sums_duplicates(rows: Tensor) -> bool:
    """Whether the CUDA kernels can sum the rows of duplicate sites themselves.

    They use atomics on a dtype twice as wide as the rows', which rules out float64 and
    deterministic mode.
    """
    return rows.is_cuda and rows.itemsize < 8 and not torch.are_deterministic_algorithms_enabled()


def may_have_duplicates(owners: Tensor) -> bool:
    """Whether a site may have several rows. On a GPU it says yes, to avoid synchronising."""
    return not (owners.is_cpu and is_owner(owners).all())


def sums_by_site(rows: Tensor, owners: Tensor) -> Tensor:
    """Returns rows in which each owner has the sum over its site, and the others zeros."""
    return scatter_reduce(rows, owners, len(rows), None, "sum", is_wide=True).to(rows.dtype)
