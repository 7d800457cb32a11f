"""Adding up the rows that share a site, where cuda/sparse/shared_sites.cuh does not."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.points.rows import reduced
from cvops.backends.common.sparse.tables import is_owner


def kernels_add_rows(rows: Tensor) -> bool:
    """The CUDA kernels add by atomics, in twice the rows' width."""
    return rows.is_cuda and rows.itemsize < 8 and not torch.are_deterministic_algorithms_enabled()


def may_share(owners: Tensor) -> bool:
    """On a GPU, to find out would synchronise."""
    return not (owners.is_cpu and is_owner(owners).all())


def sums_by_site(rows: Tensor, owners: Tensor) -> Tensor:
    """Each owner's row is the sum over its site, and the other rows are zeros."""
    return reduced(rows, owners, len(rows), None, "sum", is_wide=True).to(rows.dtype)
