"""Containers for sparse layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from cvops.ops.sparse._sequential import Sequential
from cvops.ops.sparse.sparse_structure import Sparse, SparseConvTensor

__all__ = ["RemoveGrid", "SparseModule", "SparseSequential", "ToDense"]


class SparseModule(nn.Module):
    """The base class for a module that takes a whole `SparseConvTensor`.

    `SparseSequential` passes the sparse tensor to such a module, and only its features to any
    other. Derive your own sparse blocks, such as residual ones, from this class.

    Shape:
        A subclass takes a `SparseConvTensor`, and usually returns one.

    State dict:
        It has no keys of its own.

    Example:
        >>> import torch
        >>> class Double(SparseModule):
        ...     def forward(self, x):
        ...         return x + x
        >>> features, sites = torch.tensor([[-1.0, 2]]), torch.tensor([[0, 1, 2]])
        >>> x = SparseConvTensor(features, sites, (2, 3), batch_size=1)
        >>> SparseSequential(Double())(x).features.tolist()
        [[-2.0, 4.0]]
    """

    _takes_sparse_tensors = True


class SparseSequential(SparseModule, Sequential):
    """Runs sparse layers and ordinary torch modules one after another.

    A `SparseModule` gets the whole sparse tensor. Any other module, such as `BatchNorm1d` or
    `ReLU`, gets only the features (N, C), and its result becomes the features at the same sites.
    Once a module has returned a plain tensor, as `ToDense` does, later modules get that.

    Args:
        *args: the modules in order, or one `OrderedDict` of named modules.
        **kwargs: further modules by name, which run after those.

    Shape:
        It takes what its first module takes, and returns what its last one returns.

    State dict:
        Each module's keys, after its position or name: `0.weight`, `1.running_mean` and so on.

    Example:
        >>> import torch
        >>> from cvops import SubMConv2d
        >>> features, sites = torch.tensor([[-1.0, 2]]), torch.tensor([[0, 1, 2]])
        >>> x = SparseConvTensor(features, sites, (2, 3), batch_size=1)
        >>> SparseSequential(torch.nn.ReLU())(x).features.tolist()
        [[0.0, 2.0]]
        >>> block = SparseSequential(SubMConv2d(2, 8, 3), act=torch.nn.PReLU())
        >>> block(x).features.shape, list(block.state_dict())
        (torch.Size([1, 8]), ['0.weight', '0.bias', 'act.weight'])
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        self._set_up(args, kwargs)


class ToDense(SparseModule):
    """`SparseConvTensor.dense` as a layer, to end the sparse part of a `SparseSequential`.

    Shape:
        - Input: a sparse tensor with features (N, C).
        - Output: a plain tensor `(batch_size, C, *spatial_shape)`, with zeros in the empty cells.

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> features, sites = torch.tensor([[-1.0, 2]]), torch.tensor([[0, 1, 2]])
        >>> x = SparseConvTensor(features, sites, (2, 3), batch_size=1)
        >>> ToDense()(x)[0, 1].tolist()
        [[0.0, 0.0, 0.0], [0.0, 0.0, 2.0]]
    """

    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward


class RemoveGrid(SparseModule):
    """Sets its input's `grid` to None, and returns that same sparse tensor.

    The grid is scratch memory that cvops never uses. The layer exists for models that name it.

    Shape:
        It takes any sparse tensor, and changes no shape.

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> features, sites = torch.tensor([[-1.0, 2]]), torch.tensor([[0, 1, 2]])
        >>> x = SparseConvTensor(features, sites, (2, 3), batch_size=1)
        >>> x.grid = torch.empty(6)
        >>> RemoveGrid()(x).grid is None
        True
    """

    def forward(self, x: Sparse) -> Sparse:
        x.grid = None
        return x

    if TYPE_CHECKING:
        __call__ = forward
