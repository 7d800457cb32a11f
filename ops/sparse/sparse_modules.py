"""Containers for sparse layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from cvops.ops.sparse._sequential import Sequential
from cvops.ops.sparse.sparse_structure import Sparse, SparseConvTensor

__all__ = ["RemoveGrid", "SparseModule", "SparseSequential", "ToDense"]


class SparseModule(nn.Module):
    """Marks a module to which `SparseSequential` gives the sparse tensor, and not its features."""

    _takes_sparse_tensors = True


class SparseSequential(SparseModule, Sequential):
    """Takes modules, or one `OrderedDict`, and more by name. A plain one gets only the features."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        self._set_up(args, kwargs)


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward


class RemoveGrid(SparseModule):
    def forward(self, x: Sparse) -> Sparse:
        x.grid = None
        return x

    if TYPE_CHECKING:
        __call__ = forward
