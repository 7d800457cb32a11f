"""spconv's containers, and its modules that have no kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cvops.compat.spconv import _fx
from cvops.compat.spconv.core import SparseConvTensor
from cvops.ops.segments.reduce import scatter_reduce
from cvops.ops.sparse import _sequential
from cvops.ops.sparse._pairs import Sites
from cvops.ops.sparse._sequential import is_convolution, takes_sparse_tensors
from cvops.ops.sparse._tables import check_coordinates
from cvops.ops.sparse.sparse_structure import Sparse, successor
from cvops.ops.voxels.scatter_points import distinct_cells
from cvops.registry.torch_internals import children_of

__all__ = [
    "Identity",
    "RemoveDuplicate",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
    "is_sparse_conv",
    "is_spconv_module",
]

is_spconv_module = takes_sparse_tensors
is_sparse_conv = is_convolution


class SparseModule(nn.Module):
    """The base class for a module that takes a whole `SparseConvTensor`.

    `SparseSequential` passes the sparse tensor to such a module, and only its features to any
    other. Derive your own sparse blocks, such as residual ones, from this class.

    Args:
        name: a label, kept as the attribute `name`.

    Shape:
        A subclass takes a `SparseConvTensor`, and usually returns one.

    State dict:
        It has no keys of its own.

    Example:
        >>> from cvops.compat import spconv
        >>> class Double(spconv.SparseModule):
        ...     def forward(self, x):
        ...         return x + x
        >>> features, sites = torch.tensor([[-1.0, 2]]), torch.tensor([[0, 1, 2]])
        >>> x = spconv.SparseConvTensor(features, sites, (2, 3), batch_size=1)
        >>> spconv.SparseSequential(Double())(x).features.tolist()
        [[-2.0, 4.0]]
    """

    _takes_sparse_tensors = True
    _sparse_unique_name = ""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class SparseSequential(SparseModule, _sequential.Sequential):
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
        >>> from cvops.compat import spconv
        >>> features, sites = torch.tensor([[-1.0, 2]]), torch.tensor([[0, 1, 2]])
        >>> x = spconv.SparseConvTensor(features, sites, (2, 3), batch_size=1)
        >>> spconv.SparseSequential(torch.nn.ReLU())(x).features.tolist()
        [[0.0, 2.0]]
        >>> block = spconv.SparseSequential(spconv.SubMConv2d(2, 8, 3), act=torch.nn.PReLU())
        >>> block(x).features.shape, list(block.state_dict())
        (torch.Size([1, 8]), ['0.weight', '0.bias', 'act.weight'])
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        self._set_up(args, kwargs)

    def forward(self, input: Any) -> Any:
        if not _fx.is_traced(input):
            return _sequential.Sequential.forward(self, input)
        for module in children_of(self).values():
            if takes_sparse_tensors(module):
                input = module(input)
            else:
                input = _fx.apply_to_features(module, input)
        return input


class Identity(nn.Module):
    """Returns its input, whether that is a sparse tensor or a plain one.

    Shape:
        It takes anything, and changes no shape.

    State dict:
        It has no keys.

    Example:
        >>> from cvops.compat import spconv
        >>> x = spconv.SparseConvTensor(torch.ones(1, 4), torch.tensor([[0, 2, 3]]), (8, 8), 1)
        >>> spconv.Identity()(x) is x
        True
    """

    def forward(self, input: Any) -> Any:
        return input

    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class ToDense(SparseModule):
    """`SparseConvTensor.dense` as a layer, to end the sparse part of a `SparseSequential`.

    Args:
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: a sparse tensor with features (N, C).
        - Output: a plain tensor `(batch_size, C, *spatial_shape)`, with zeros in the empty cells.

    State dict:
        It has no keys.

    Example:
        >>> from cvops.compat import spconv
        >>> features, sites = torch.tensor([[-1.0, 2]]), torch.tensor([[0, 1, 2]])
        >>> x = spconv.SparseConvTensor(features, sites, (2, 3), batch_size=1)
        >>> spconv.ToDense()(x)[0, 1].tolist()
        [[0.0, 0.0, 0.0], [0.0, 0.0, 2.0]]
    """

    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward


class RemoveGrid(SparseModule):
    """Sets its input's `grid` to None, and returns that same sparse tensor.

    The grid is scratch memory that cvops never uses. The layer exists for models that name it.

    Args:
        name: a label, kept as the attribute `name`.

    Shape:
        It takes any sparse tensor, and changes no shape.

    State dict:
        It has no keys.

    Example:
        >>> from cvops.compat import spconv
        >>> features, sites = torch.tensor([[-1.0, 2]]), torch.tensor([[0, 1, 2]])
        >>> x = spconv.SparseConvTensor(features, sites, (2, 3), batch_size=1)
        >>> x.grid = torch.empty(6)
        >>> spconv.RemoveGrid()(x).grid is None
        True
    """

    def forward(self, x: Sparse) -> Sparse:
        x.grid = None
        return x

    if TYPE_CHECKING:
        __call__ = forward


class RemoveDuplicate(SparseModule):
    """Keeps the first row of each site. The result is sorted by site, and has no rulebooks."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        if _fx.is_traced(x):
            return _fx.record_layer(self, RemoveDuplicate.forward, x)
        check_coordinates(*Sites.of(x.indices, x.batch_size, x.spatial_shape))
        distinct, site_of_row, _ = distinct_cells(x.indices)
        rows = torch.arange(len(site_of_row), device=site_of_row.device)
        return x.select_by_index(scatter_reduce(rows, site_of_row, "min", len(distinct)))


class _OnFeatures(nn.Module):
    """Lets the torch module that follows it among the bases take a sparse tensor too."""

    def forward(self, input: Any) -> Any:
        if _fx.is_traced(input):
            return _fx.record_layer(self, _OnFeatures.forward, input)
        if isinstance(input, Tensor):
            return super().forward(input)
        if torch.compiler.is_compiling():
            return successor(input, _sequential.apply_to_rows(self, input.features))
        return successor(input, super().forward(input.features))


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with the same arguments, for a sparse tensor or a plain one.

    Shape:
        It takes a sparse tensor or features (N, C), and changes no shape.

    State dict:
        Those of `BatchNorm1d`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 3]])
        >>> x = spconv.SparseConvTensor(torch.tensor([[-1.0], [3]]), sites, [4], batch_size=1)
        >>> spconv.SparseBatchNorm(1)(x).features.round().tolist()
        [[-1.0], [1.0]]
    """

    _takes_sparse_tensors = True


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm`, with the same arguments, for a sparse tensor or a plain one.

    Shape:
        It takes a sparse tensor or features (N, C), and changes no shape.

    State dict:
        Those of `SyncBatchNorm`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 3]])
        >>> x = spconv.SparseConvTensor(torch.tensor([[-1.0], [3]]), sites, [4], batch_size=1)
        >>> spconv.SparseSyncBatchNorm(1)(x).features.round().tolist()
        [[-1.0], [1.0]]
    """


class SparseReLU(_OnFeatures, nn.ReLU):
    """`torch.nn.ReLU`, with the same arguments, for a sparse tensor or a plain one.

    Shape:
        It takes a sparse tensor or features (N, C), and changes no shape.

    State dict:
        It has no keys.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 3]])
        >>> x = spconv.SparseConvTensor(torch.tensor([[-1.0], [3]]), sites, [4], batch_size=1)
        >>> spconv.SparseReLU()(x).features.tolist()
        [[0.0], [3.0]]
    """

    _takes_sparse_tensors = True


class SparseIdentity(_OnFeatures, nn.Identity):
    """`torch.nn.Identity`, with the same arguments, for a sparse tensor or a plain one.

    Shape:
        It takes a sparse tensor or features (N, C), and changes no shape.

    State dict:
        It has no keys.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 3]])
        >>> x = spconv.SparseConvTensor(torch.tensor([[-1.0], [3]]), sites, [4], batch_size=1)
        >>> spconv.SparseIdentity()(x).features.tolist()
        [[-1.0], [3.0]]
    """


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """Sets each `SparseModule`'s attribute `_sparse_unique_name` to its path within `module`.

    Example:
        >>> model = SparseSequential(last=ToDense())
        >>> assign_name_for_sparse_modules(model)
        >>> model.last._sparse_unique_name
        'last'
    """
    for name, each in module.named_modules():
        if isinstance(each, SparseModule):
            each._sparse_unique_name = name
