"""The sparse layers of `spconv.pytorch` 2.3. `cvops run` offers them under that name.

The options that choose among spconv's own algorithms (`algo`, `fp32_accum` and
`large_kernel_fast_algo`) are accepted and change nothing. Sums are always at least float32.

Models trained with spconv depend on four of its quirks, so these layers have them too. A pointwise
weight is not transposed, a submanifold layer ignores its stride, a dilated transposed layer crops
its result, and a pooled maximum is at least 0.
"""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cvops.compat import _sparse_quirks
from cvops.ops.core._arguments import Size
from cvops.ops.sparse import _layers, _sequential, sparse_structure
from cvops.ops.sparse._pairs import Geometry
from cvops.ops.sparse.sparse_structure import Sparse
from cvops.registry.torch_internals import before_loading, copy_stored_versions

__all__ = [
    "ConvAlgo",
    "Identity",
    "RemoveGrid",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTensor",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
    "SparseModule",
    "SparseSequential",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "ToDense",
    "convert_state_dict",
]


class ConvAlgo(enum.Enum):
    """spconv's names for its algorithms. A layer accepts any of them, and computes the same.

    Attributes:
        Native: spconv's gather, GEMM and scatter.
        MaskImplicitGemm: spconv's implicit GEMM.
        MaskSplitImplicitGemm: a variant of that.

    Example:
        >>> from cvops.compat import spconv
        >>> spconv.SubMConv3d(4, 8, 3, algo=spconv.ConvAlgo.Native).algo
        <ConvAlgo.Native: 0>
    """

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class SparseConvTensor(sparse_structure.SparseConvTensor):
    """`cvops.SparseConvTensor` with spconv's further arguments, and with the same methods.

    Args:
        features: (N, C), one row for each active site.
        indices: (N, 1 + n) int32 or int64: each row's batch index, and then its n coordinates.
        spatial_shape: the n sides of the grid.
        batch_size: the number of scenes in the batch.
        grid: scratch memory, which is passed on and never used.
        voxel_num: passed on to the layers' results, and otherwise unused.
        indice_dict: the rulebooks of earlier layers, by `indice_key`. Pass another tensor's to keep
            them when you build a tensor by hand.

    State dict:
        It is not a module, and has none.

    Example:
        >>> from cvops.compat import spconv
        >>> x = spconv.SparseConvTensor(torch.ones(1, 4), torch.tensor([[0, 2, 3]]), (8, 8), 1)
        >>> y = spconv.SubMConv2d(4, 6, 3, indice_key="fine")(x)
        >>> stored = y.indice_dict
        >>> z = spconv.SparseConvTensor(-y.features, y.indices, (8, 8), 1, indice_dict=stored)
        >>> list(z.indice_dict), z.dense().shape
        (['fine'], torch.Size([1, 6, 8, 8]))
    """

    _inherited = ("voxel_num",)

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Any = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
    ) -> None:
        super().__init__(features, indices, spatial_shape, batch_size, grid)
        self.voxel_num, self.indice_dict = voxel_num, {} if indice_dict is None else indice_dict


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


_VOXEL_COUNT = "max_num_voxels_during_training"


def _record_voxel_count(layer: nn.Module) -> None:
    """Tracks the layer's largest number of output sites, by which spconv sizes its exports."""
    layer.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
    layer.register_forward_hook(_raise_voxel_count)
    before_loading(layer, _supply_voxel_count)


def _raise_voxel_count(layer: nn.Module, _: Any, result: SparseConvTensor) -> None:
    if layer.training:
        getattr(layer, _VOXEL_COUNT).clamp_(min=result.features.shape[0])


def _supply_voxel_count(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a checkpoint load that was made without `record_voxel_count`, as spconv does."""
    state_dict.setdefault(prefix + _VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))


class SparseConvolution(SparseModule, _layers.Convolution):
    """The base of spconv's convolutions, which map one `SparseConvTensor` to another.

    A layer first builds a rulebook, which lists the input row that each tap
    (position in the kernel) brings to each output row. An output is the bias plus the sum of those
    inputs, each multiplied by its tap's matrix. The layer is a regular one unless `subm`,
    `transposed` or `inverse` is set.

    It differs from cvops' own layers in its weight's layout, and in three quirks that spconv's
    checkpoints depend on. A pointwise layer reads its weight's memory as
    (in_channels, out_channels), whatever its shape says. A submanifold layer ignores its stride. A
    dilated transposed layer crops its result to the size that it would have without dilation.

    Args:
        ndim: the number of spatial axes, from 1 to 4.
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel between neighbouring outputs.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        subm: whether it is a submanifold layer, which keeps the input's sites.
        output_padding: the cells added at the far end of each axis of a transposed layer's result.
        transposed: whether it is a transposed layer.
        inverse: whether it is an inverse layer, which returns to an earlier layer's input sites.
        indice_key: a name for the rulebook, by which later submanifold or inverse layers reuse it.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
            Submanifold and inverse layers ignore it.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 1 + ndim).
        - Output: features (M, out_channels) and indices (M, 1 + ndim). The kind of layer decides
          the M sites.

    State dict:
        - `weight`: `(out_channels, *kernel_size, in_channels / groups)`.
        - `bias`: (out_channels,), unless `bias=False`.
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> features, sites = torch.tensor([[-1.0], [-3]]), torch.tensor([[0, 2], [0, 3]])
        >>> x = spconv.SparseConvTensor(features, sites, [8], batch_size=1)
        >>> spconv.SparseConvolution(1, 1, 4, kernel_size=3, padding=1)(x).indices[:, 1].tolist()
        [1, 2, 3, 4]
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Size = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.algo = algo
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        self._set_up(
            ndim, *sizes, groups, bias, subm, output_padding, transposed, inverse, indice_key
        )
        if record_voxel_count and not (subm or inverse):
            _record_voxel_count(self)

    _outputs_first = True

    def _weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, *self.kernel_size, self.in_channels // self.groups

    def _matrices(self, weight: Tensor) -> Tensor:
        if self._is_pointwise() and self.groups == 1:
            return weight.reshape(1, weight.shape[-1], weight.shape[0])
        return weight.flatten(1, -2).permute(1, 2, 0)

    def _geometry(self) -> Geometry:
        return _sparse_quirks.cropped(super()._geometry())


class _Regular(SparseConvolution):
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(
            self.ndim,
            *sizes,
            groups,
            bias,
            False,
            0,
            self.transposed,
            False,
            indice_key,
            algo,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _Transposed(_Regular):
    transposed = True


class _Submanifold(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(
            self.ndim, *sizes, groups, bias, True, indice_key=indice_key, algo=algo, name=name
        )


class _Inverse(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        groups: int = 1,
    ) -> None:
        sizes = self.ndim, in_channels, out_channels, kernel_size, 1, 0, 1, groups
        super().__init__(*sizes, bias, inverse=True, indice_key=indice_key, algo=algo, name=name)


class SparseMaxPool(SparseModule, _sparse_quirks.MaxPool):
    """The base of spconv's max pooling layers.

    An output is each channel's maximum over the input sites under the kernel. As in spconv, it is
    at least 0. With an `indice_key`, the layer can be the partner of an inverse convolution.

    Args:
        ndim: the number of spatial axes, from 1 to 4.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. None means `kernel_size`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        subm: whether to keep the input's sites and centre the kernel.
        algo: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 1 + ndim).
        - Output: features (M, C) and sorted indices (M, 1 + ndim), or with `subm` the input's
          indices.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count` and without
          `subm`.

    Example:
        >>> from cvops.compat import spconv
        >>> features, sites = torch.tensor([[-1.0], [-3]]), torch.tensor([[0, 2], [0, 3]])
        >>> x = spconv.SparseConvTensor(features, sites, [8], batch_size=1)
        >>> spconv.SparseMaxPool(1, kernel_size=2, stride=2)(x).features.tolist()
        [[0.0]]
    """

    def __init__(
        self,
        ndim: int,
        kernel_size: Size = 3,
        stride: Size | None = 1,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.indice_key, self.algo = indice_key, algo
        self._set_up(
            ndim, kernel_size, kernel_size if stride is None else stride, padding, dilation, subm
        )
        if record_voxel_count and not subm:
            _record_voxel_count(self)


class _MaxPool(SparseMaxPool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = self.ndim, kernel_size, stride, padding, dilation
        super().__init__(*sizes, indice_key, False, algo, record_voxel_count, name)


class SparseConv1d(_Regular):
    """spconv's regular sparse convolution in 1-D, usually strided to downsample.

    It has an output site wherever its kernel covers at least one input site. There it computes what
    a dense convolution would. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel between neighbouring outputs.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 2), on a grid (L,).
        - Output: features (M, out_channels) and sorted indices (M, 2). Each side of the grid
          becomes `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `weight`: (out_channels, kL, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 1], [0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4], batch_size=1)
        >>> layer = spconv.SparseConv1d(1, 1, kernel_size=2, stride=2, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)
        >>> y.features.tolist(), y.indices.tolist(), y.spatial_shape
        ([[2.0], [1.0]], [[0, 0], [0, 1]], [2])
    """

    ndim = 1


class SparseConv2d(_Regular):
    """spconv's regular sparse convolution in 2-D, usually strided to downsample.

    It has an output site wherever its kernel covers at least one input site. There it computes what
    a dense convolution would. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel between neighbouring outputs.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 3), on a grid (H, W).
        - Output: features (M, out_channels) and sorted indices (M, 3). Each side of the grid
          becomes `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `weight`: (out_channels, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4, 4], batch_size=1)
        >>> layer = spconv.SparseConv2d(1, 1, kernel_size=2, stride=2, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)
        >>> y.features.tolist(), y.indices.tolist(), y.spatial_shape
        ([[2.0], [1.0]], [[0, 0, 0], [0, 0, 1]], [2, 2])
    """

    ndim = 2


class SparseConv3d(_Regular):
    """spconv's regular sparse convolution in 3-D, usually strided to downsample.

    It has an output site wherever its kernel covers at least one input site. There it computes what
    a dense convolution would. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel between neighbouring outputs.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 4), on a grid (D, H, W).
        - Output: features (M, out_channels) and sorted indices (M, 4). Each side of the grid
          becomes `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `weight`: (out_channels, kD, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4], batch_size=1)
        >>> layer = spconv.SparseConv3d(1, 1, kernel_size=2, stride=2, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)
        >>> y.features.tolist(), y.indices.tolist(), y.spatial_shape
        ([[2.0], [1.0]], [[0, 0, 0, 0], [0, 0, 0, 1]], [2, 2, 2])
    """

    ndim = 3


class SparseConv4d(_Regular):
    """spconv's regular sparse convolution in 4-D, usually strided to downsample.

    It has an output site wherever its kernel covers at least one input site. There it computes what
    a dense convolution would. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel between neighbouring outputs.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 5), on a grid (T, D, H, W).
        - Output: features (M, out_channels) and sorted indices (M, 5). Each side of the grid
          becomes `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `weight`: (out_channels, kT, kD, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4, 4], batch_size=1)
        >>> layer = spconv.SparseConv4d(1, 1, kernel_size=2, stride=2, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)
        >>> y.features.tolist(), y.indices.tolist(), y.spatial_shape
        ([[2.0], [1.0]], [[0, 0, 0, 0, 0], [0, 0, 0, 0, 1]], [2, 2, 2, 2])
    """

    ndim = 4


class SubMConv1d(_Submanifold):
    """spconv's submanifold sparse convolution in 1-D, which keeps the input's sites.

    It computes a centred convolution at the input's sites only, so the tensor stays as sparse as it
    was however many such layers follow. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: ignored, as in spconv.
        padding: has no effect, since the kernel is always centred.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name for the rulebook. Layers that have the same key, sites, kernel size and
            dilation build it only once.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 2), on a grid (L,).
        - Output: features (N, out_channels), with the input's indices and grid.

    State dict:
        - `weight`: (out_channels, kL, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 1], [0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4], batch_size=1)
        >>> layer = spconv.SubMConv1d(1, 1, kernel_size=3, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)  # only the first two sites are neighbours
        >>> y.features.tolist(), torch.equal(y.indices, sites)
        ([[2.0], [2.0], [1.0]], True)
    """

    ndim = 1


class SubMConv2d(_Submanifold):
    """spconv's submanifold sparse convolution in 2-D, which keeps the input's sites.

    It computes a centred convolution at the input's sites only, so the tensor stays as sparse as it
    was however many such layers follow. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: ignored, as in spconv.
        padding: has no effect, since the kernel is always centred.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name for the rulebook. Layers that have the same key, sites, kernel size and
            dilation build it only once.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 3), on a grid (H, W).
        - Output: features (N, out_channels), with the input's indices and grid.

    State dict:
        - `weight`: (out_channels, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4, 4], batch_size=1)
        >>> layer = spconv.SubMConv2d(1, 1, kernel_size=3, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)  # only the first two sites are neighbours
        >>> y.features.tolist(), torch.equal(y.indices, sites)
        ([[2.0], [2.0], [1.0]], True)
    """

    ndim = 2


class SubMConv3d(_Submanifold):
    """spconv's submanifold sparse convolution in 3-D, which keeps the input's sites.

    It computes a centred convolution at the input's sites only, so the tensor stays as sparse as it
    was however many such layers follow. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: ignored, as in spconv.
        padding: has no effect, since the kernel is always centred.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name for the rulebook. Layers that have the same key, sites, kernel size and
            dilation build it only once.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 4), on a grid (D, H, W).
        - Output: features (N, out_channels), with the input's indices and grid.

    State dict:
        - `weight`: (out_channels, kD, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4], batch_size=1)
        >>> layer = spconv.SubMConv3d(1, 1, kernel_size=3, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)  # only the first two sites are neighbours
        >>> y.features.tolist(), torch.equal(y.indices, sites)
        ([[2.0], [2.0], [1.0]], True)
    """

    ndim = 3


class SubMConv4d(_Submanifold):
    """spconv's submanifold sparse convolution in 4-D, which keeps the input's sites.

    It computes a centred convolution at the input's sites only, so the tensor stays as sparse as it
    was however many such layers follow. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: ignored, as in spconv.
        padding: has no effect, since the kernel is always centred.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name for the rulebook. Layers that have the same key, sites, kernel size and
            dilation build it only once.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 5), on a grid (T, D, H, W).
        - Output: features (N, out_channels), with the input's indices and grid.

    State dict:
        - `weight`: (out_channels, kT, kD, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4, 4], batch_size=1)
        >>> layer = spconv.SubMConv4d(1, 1, kernel_size=3, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)  # only the first two sites are neighbours
        >>> y.features.tolist(), torch.equal(y.indices, sites)
        ([[2.0], [2.0], [1.0]], True)
    """

    ndim = 4


class SparseConvTranspose1d(_Transposed):
    """spconv's transposed sparse convolution in 1-D, which upsamples and creates sites.

    Each input site spreads its features over all the cells that its kernel reaches. To return to
    the sites of an earlier layer instead, use `SparseInverseConv1d`. See `SparseConvolution` for
    what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step in the result between neighbouring inputs.
        padding: the cells removed from both ends of each axis of the result.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 2), on a grid (L,).
        - Output: features (M, out_channels) and sorted indices (M, 2). Each side of the grid
          becomes `(side - 1) * stride - 2 * padding + kernel_size`, whatever the dilation, as in
          spconv.

    State dict:
        - `weight`: (out_channels, kL, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 1]])
        >>> x = spconv.SparseConvTensor(torch.ones(1, 1), sites, [2], batch_size=1)
        >>> y = spconv.SparseConvTranspose1d(1, 8, kernel_size=2, stride=2)(x)
        >>> y.features.shape, y.indices[0].tolist(), y.spatial_shape
        (torch.Size([2, 8]), [0, 2], [4])
    """

    ndim = 1


class SparseConvTranspose2d(_Transposed):
    """spconv's transposed sparse convolution in 2-D, which upsamples and creates sites.

    Each input site spreads its features over all the cells that its kernel reaches. To return to
    the sites of an earlier layer instead, use `SparseInverseConv2d`. See `SparseConvolution` for
    what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step in the result between neighbouring inputs.
        padding: the cells removed from both ends of each axis of the result.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 3), on a grid (H, W).
        - Output: features (M, out_channels) and sorted indices (M, 3). Each side of the grid
          becomes `(side - 1) * stride - 2 * padding + kernel_size`, whatever the dilation, as in
          spconv.

    State dict:
        - `weight`: (out_channels, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 1]])
        >>> x = spconv.SparseConvTensor(torch.ones(1, 1), sites, [2, 2], batch_size=1)
        >>> y = spconv.SparseConvTranspose2d(1, 8, kernel_size=2, stride=2)(x)
        >>> y.features.shape, y.indices[0].tolist(), y.spatial_shape
        (torch.Size([4, 8]), [0, 0, 2], [4, 4])
    """

    ndim = 2


class SparseConvTranspose3d(_Transposed):
    """spconv's transposed sparse convolution in 3-D, which upsamples and creates sites.

    Each input site spreads its features over all the cells that its kernel reaches. To return to
    the sites of an earlier layer instead, use `SparseInverseConv3d`. See `SparseConvolution` for
    what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step in the result between neighbouring inputs.
        padding: the cells removed from both ends of each axis of the result.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 4), on a grid (D, H, W).
        - Output: features (M, out_channels) and sorted indices (M, 4). Each side of the grid
          becomes `(side - 1) * stride - 2 * padding + kernel_size`, whatever the dilation, as in
          spconv.

    State dict:
        - `weight`: (out_channels, kD, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 1]])
        >>> x = spconv.SparseConvTensor(torch.ones(1, 1), sites, [2, 2, 2], batch_size=1)
        >>> y = spconv.SparseConvTranspose3d(1, 8, kernel_size=2, stride=2)(x)
        >>> y.features.shape, y.indices[0].tolist(), y.spatial_shape
        (torch.Size([8, 8]), [0, 0, 0, 2], [4, 4, 4])
    """

    ndim = 3


class SparseConvTranspose4d(_Transposed):
    """spconv's transposed sparse convolution in 4-D, which upsamples and creates sites.

    Each input site spreads its features over all the cells that its kernel reaches. To return to
    the sites of an earlier layer instead, use `SparseInverseConv4d`. See `SparseConvolution` for
    what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step in the result between neighbouring inputs.
        padding: the cells removed from both ends of each axis of the result.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, in_channels) and indices (N, 5), on a grid (T, D, H, W).
        - Output: features (M, out_channels) and sorted indices (M, 5). Each side of the grid
          becomes `(side - 1) * stride - 2 * padding + kernel_size`, whatever the dilation, as in
          spconv.

    State dict:
        - `weight`: (out_channels, kT, kD, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0, 1]])
        >>> x = spconv.SparseConvTensor(torch.ones(1, 1), sites, [2, 2, 2, 2], batch_size=1)
        >>> y = spconv.SparseConvTranspose4d(1, 8, kernel_size=2, stride=2)(x)
        >>> y.features.shape, y.indices[0].tolist(), y.spatial_shape
        (torch.Size([16, 8]), [0, 0, 0, 0, 2], [4, 4, 4, 4])
    """

    ndim = 4


class SparseInverseConv1d(_Inverse):
    """spconv's inverse sparse convolution in 1-D, which returns to earlier sites.

    It uses the rulebook of its partner, the earlier layer with the same `indice_key`, with inputs
    and outputs exchanged. That restores the partner's input sites in their order, as a U-Net's skip
    connection needs. It has its own weights, and does not restore the features.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: must equal the partner's.
        indice_key: the partner's key.
        bias: whether to add a learned bias at each output site.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.
        groups: how many groups the channels form. An output reads only its own group's inputs.

    Shape:
        - Input: features (M, in_channels) and indices (M, 2), at the partner's output sites.
        - Output: features (N, out_channels), with the indices (N, 2) and the grid (L,) of the
          partner's input.

    State dict:
        - `weight`: (out_channels, kL, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 1], [0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4], batch_size=1)
        >>> down = spconv.SparseConv1d(1, 8, kernel_size=2, stride=2, indice_key="down")
        >>> y = spconv.SparseInverseConv1d(8, 5, kernel_size=2, indice_key="down")(down(x))
        >>> y.features.shape, torch.equal(y.indices, sites)
        (torch.Size([3, 5]), True)
    """

    ndim = 1


class SparseInverseConv2d(_Inverse):
    """spconv's inverse sparse convolution in 2-D, which returns to earlier sites.

    It uses the rulebook of its partner, the earlier layer with the same `indice_key`, with inputs
    and outputs exchanged. That restores the partner's input sites in their order, as a U-Net's skip
    connection needs. It has its own weights, and does not restore the features.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: must equal the partner's.
        indice_key: the partner's key.
        bias: whether to add a learned bias at each output site.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.
        groups: how many groups the channels form. An output reads only its own group's inputs.

    Shape:
        - Input: features (M, in_channels) and indices (M, 3), at the partner's output sites.
        - Output: features (N, out_channels), with the indices (N, 3) and the grid (H, W) of the
          partner's input.

    State dict:
        - `weight`: (out_channels, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4, 4], batch_size=1)
        >>> down = spconv.SparseConv2d(1, 8, kernel_size=2, stride=2, indice_key="down")
        >>> y = spconv.SparseInverseConv2d(8, 5, kernel_size=2, indice_key="down")(down(x))
        >>> y.features.shape, torch.equal(y.indices, sites)
        (torch.Size([3, 5]), True)
    """

    ndim = 2


class SparseInverseConv3d(_Inverse):
    """spconv's inverse sparse convolution in 3-D, which returns to earlier sites.

    It uses the rulebook of its partner, the earlier layer with the same `indice_key`, with inputs
    and outputs exchanged. That restores the partner's input sites in their order, as a U-Net's skip
    connection needs. It has its own weights, and does not restore the features.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: must equal the partner's.
        indice_key: the partner's key.
        bias: whether to add a learned bias at each output site.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.
        groups: how many groups the channels form. An output reads only its own group's inputs.

    Shape:
        - Input: features (M, in_channels) and indices (M, 4), at the partner's output sites.
        - Output: features (N, out_channels), with the indices (N, 4) and the grid (D, H, W) of the
          partner's input.

    State dict:
        - `weight`: (out_channels, kD, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4], batch_size=1)
        >>> down = spconv.SparseConv3d(1, 8, kernel_size=2, stride=2, indice_key="down")
        >>> y = spconv.SparseInverseConv3d(8, 5, kernel_size=2, indice_key="down")(down(x))
        >>> y.features.shape, torch.equal(y.indices, sites)
        (torch.Size([3, 5]), True)
    """

    ndim = 3


class SparseInverseConv4d(_Inverse):
    """spconv's inverse sparse convolution in 4-D, which returns to earlier sites.

    It uses the rulebook of its partner, the earlier layer with the same `indice_key`, with inputs
    and outputs exchanged. That restores the partner's input sites in their order, as a U-Net's skip
    connection needs. It has its own weights, and does not restore the features.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: must equal the partner's.
        indice_key: the partner's key.
        bias: whether to add a learned bias at each output site.
        algo: accepted and ignored.
        fp32_accum: accepted and ignored.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.
        groups: how many groups the channels form. An output reads only its own group's inputs.

    Shape:
        - Input: features (M, in_channels) and indices (M, 5), at the partner's output sites.
        - Output: features (N, out_channels), with the indices (N, 5) and the grid (T, D, H, W) of
          the partner's input.

    State dict:
        - `weight`: (out_channels, kT, kD, kH, kW, in_channels / groups).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 3]])
        >>> x = spconv.SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4, 4], batch_size=1)
        >>> down = spconv.SparseConv4d(1, 8, kernel_size=2, stride=2, indice_key="down")
        >>> y = spconv.SparseInverseConv4d(8, 5, kernel_size=2, indice_key="down")(down(x))
        >>> y.features.shape, torch.equal(y.indices, sites)
        (torch.Size([3, 5]), True)
    """

    ndim = 4


class SparseMaxPool1d(_MaxPool):
    """spconv's sparse max pooling in 1-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's maximum over those sites. As in spconv, the result is at least 0. Every input that
    equals the maximum gets the whole gradient.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. None means `kernel_size`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 2), on a grid (L,).
        - Output: features (M, C) and sorted indices (M, 2). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 1], [0, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4], batch_size=1)
        >>> spconv.SparseMaxPool1d(kernel_size=2, stride=2)(x).features.tolist()
        [[5.0], [0.0]]
    """

    ndim = 1


class SparseMaxPool2d(_MaxPool):
    """spconv's sparse max pooling in 2-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's maximum over those sites. As in spconv, the result is at least 0. Every input that
    equals the maximum gets the whole gradient.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. None means `kernel_size`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 3), on a grid (H, W).
        - Output: features (M, C) and sorted indices (M, 3). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4, 4], batch_size=1)
        >>> spconv.SparseMaxPool2d(kernel_size=2, stride=2)(x).features.tolist()
        [[5.0], [0.0]]
    """

    ndim = 2


class SparseMaxPool3d(_MaxPool):
    """spconv's sparse max pooling in 3-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's maximum over those sites. As in spconv, the result is at least 0. Every input that
    equals the maximum gets the whole gradient.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. None means `kernel_size`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 4), on a grid (D, H, W).
        - Output: features (M, C) and sorted indices (M, 4). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4, 4, 4], batch_size=1)
        >>> spconv.SparseMaxPool3d(kernel_size=2, stride=2)(x).features.tolist()
        [[5.0], [0.0]]
    """

    ndim = 3


class SparseMaxPool4d(_MaxPool):
    """spconv's sparse max pooling in 4-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's maximum over those sites. As in spconv, the result is at least 0. Every input that
    equals the maximum gets the whole gradient.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. None means `kernel_size`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites seen in training.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 5), on a grid (T, D, H, W).
        - Output: features (M, C) and sorted indices (M, 5). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4, 4, 4, 4], batch_size=1)
        >>> spconv.SparseMaxPool4d(kernel_size=2, stride=2)(x).features.tolist()
        [[5.0], [0.0]]
    """

    ndim = 4


def convert_state_dict(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Converts sparse convolutions' weights between mmcv's layout and spconv's.

    Args:
        model: the model that is to load the result. Each of its sparse convolutions decides the
            direction: spconv's layers take weights in mmcv's layout, and cvops' or mmcv's take
            spconv's.
        state_dict: a checkpoint in the other layout. It is not changed.

    Returns:
        A new state dict for `model`. All other entries are passed through.

    Raises:
        ValueError: if a weight does not have the other layout's shape.

    Example:
        >>> from cvops import SubMConv2d as Other
        >>> layer = SubMConv2d(4, 8, 3)
        >>> layer.load_state_dict(convert_state_dict(layer, Other(4, 8, 3).state_dict()))
        <All keys matched successfully>
    """
    converted: Any = OrderedDict(state_dict)
    copy_stored_versions(model.state_dict(), converted)
    layer: Any
    for name, layer in model.named_modules(remove_duplicate=False):
        key = f"{name}.weight".lstrip(".")
        if key not in converted or not _sequential.is_convolution(layer):
            continue
        is_ours, weight = isinstance(layer, SparseConvolution), converted[key]
        taps = *layer.kernel_size, layer.in_channels // layer.groups
        ours, mmcvs = (layer.out_channels, *taps), (*taps, layer.out_channels)
        if weight.shape != (mmcvs if is_ours else ours):
            raise ValueError(
                f"convert_state_dict: {key} has shape {tuple(weight.shape)}; "
                f"expected the other form's, {mmcvs if is_ours else ours}"
            )
        if not layer._is_pointwise() or layer.groups > 1:
            weight = weight.movedim(-1, 0) if is_ours else weight.movedim(0, -1)
        converted[key] = weight.reshape(ours if is_ours else mmcvs).clone(
            memory_format=torch.contiguous_format
        )
    return converted
