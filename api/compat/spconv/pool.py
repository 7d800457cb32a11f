"""spconv's pooling layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.fx import Proxy

from cvops.compat import _sparse_quirks
from cvops.compat.spconv import _fx
from cvops.compat.spconv._voxel_count import CountsVoxels
from cvops.compat.spconv.core import NO_INT8, ConvAlgo, SparseConvTensor
from cvops.compat.spconv.modules import SparseModule
from cvops.ops.core._arguments import Size
from cvops.ops.sparse import _averages, _layers
from cvops.ops.sparse.sparse_structure import Sparse

__all__ = [
    "SparseAvgPool",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxOrAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class _Pool(SparseModule, CountsVoxels, _layers.MaxPool):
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
        self._count_voxels(record_voxel_count, has_new_sites=not subm)

    def forward(self, input: Sparse) -> Sparse:
        if isinstance(input, Proxy):
            return _fx.record_layer(self, _Pool.forward, input)
        if input.features.is_quantized:
            raise NotImplementedError(NO_INT8)
        return _layers.MaxPool.forward(self, input)

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward


class _FixedAxes(_Pool):
    """A layer whose class sets `ndim`."""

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


class SparseMaxPool(_Pool, _sparse_quirks.MaxPool):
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 1 + ndim).
        - Output: features (M, C) and sorted indices (M, 1 + ndim), or with `subm` the input's
          indices.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count` and without
          `subm`.

    Example:
        >>> import torch
        >>> from cvops.compat import spconv
        >>> features, sites = torch.tensor([[-1.0], [-3]]), torch.tensor([[0, 2], [0, 3]])
        >>> x = spconv.SparseConvTensor(features, sites, [8], batch_size=1)
        >>> spconv.SparseMaxPool(1, kernel_size=2, stride=2)(x).features.tolist()
        [[0.0]]
    """


class _MaxPool(_FixedAxes, SparseMaxPool):
    pass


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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 2), on a grid (L,).
        - Output: features (M, C) and sorted indices (M, 2). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> import torch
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 3), on a grid (H, W).
        - Output: features (M, C) and sorted indices (M, 3). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> import torch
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 4), on a grid (D, H, W).
        - Output: features (M, C) and sorted indices (M, 4). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> import torch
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 5), on a grid (T, D, H, W).
        - Output: features (M, C) and sorted indices (M, 5). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> import torch
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4, 4, 4, 4], batch_size=1)
        >>> spconv.SparseMaxPool4d(kernel_size=2, stride=2)(x).features.tolist()
        [[5.0], [0.0]]
    """

    ndim = 4


class SparseAvgPool(_Pool, _averages.AvgPool):
    """The base of spconv's average pooling layers.

    An output is each channel's mean over the input rows under the kernel, so empty cells do not
    count. With an `indice_key`, the layer can be the partner of an inverse convolution.

    Args:
        ndim: the number of spatial axes, from 1 to 4.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. None means `kernel_size`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        subm: whether to keep the input's sites and centre the kernel.
        algo: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites that it has made.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 1 + ndim).
        - Output: features (M, C) and sorted indices (M, 1 + ndim), or with `subm` the input's
          indices.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count` and without
          `subm`.

    Example:
        >>> import torch
        >>> from cvops.compat import spconv
        >>> features, sites = torch.tensor([[-1.0], [-3]]), torch.tensor([[0, 2], [0, 3]])
        >>> x = spconv.SparseConvTensor(features, sites, [8], batch_size=1)
        >>> spconv.SparseAvgPool(1, kernel_size=2, stride=2)(x).features.tolist()
        [[-2.0]]
    """


class _AvgPool(_FixedAxes, SparseAvgPool):
    pass


class SparseAvgPool1d(_AvgPool):
    """spconv's sparse average pooling in 1-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's mean over the rows at those sites. Empty cells and padding do not count.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. None means `kernel_size`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites that it has made.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 2), on a grid (L,).
        - Output: features (M, C) and sorted indices (M, 2). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> import torch
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 1], [0, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4], batch_size=1)
        >>> spconv.SparseAvgPool1d(kernel_size=2, stride=2)(x).features.tolist()
        [[3.0], [-2.0]]
    """

    ndim = 1


class SparseAvgPool2d(_AvgPool):
    """spconv's sparse average pooling in 2-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's mean over the rows at those sites. Empty cells and padding do not count.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. None means `kernel_size`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites that it has made.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 3), on a grid (H, W).
        - Output: features (M, C) and sorted indices (M, 3). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> import torch
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4, 4], batch_size=1)
        >>> spconv.SparseAvgPool2d(kernel_size=2, stride=2)(x).features.tolist()
        [[3.0], [-2.0]]
    """

    ndim = 2


class SparseAvgPool3d(_AvgPool):
    """spconv's sparse average pooling in 3-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's mean over the rows at those sites. Empty cells and padding do not count.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. None means `kernel_size`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        indice_key: a name under which to store the rulebook, for an inverse layer to use.
        algo: accepted and ignored.
        record_voxel_count: whether to keep the largest number of output sites that it has made.
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: features (N, C) and indices (N, 4), on a grid (D, H, W).
        - Output: features (M, C) and sorted indices (M, 4). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `max_num_voxels_during_training`: (1,) int32, only with `record_voxel_count`.

    Example:
        >>> import torch
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4, 4, 4], batch_size=1)
        >>> spconv.SparseAvgPool3d(kernel_size=2, stride=2)(x).features.tolist()
        [[3.0], [-2.0]]
    """

    ndim = 3


class SparseGlobalMaxOrAvgPool(SparseModule):
    """The base of the two global pooling layers."""

    def __init__(self, is_mean: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.is_mean = is_mean

    def forward(self, input: SparseConvTensor) -> Tensor:
        if isinstance(input, Proxy):
            return _fx.record_layer(self, SparseGlobalMaxOrAvgPool.forward, input)
        if input.features.is_quantized:
            raise NotImplementedError(NO_INT8)
        return _averages.pool_scenes(input, "mean" if self.is_mean else "max")

    if TYPE_CHECKING:
        __call__ = forward


class SparseGlobalMaxPool(SparseGlobalMaxOrAvgPool):
    """Takes each channel's maximum over all the rows of each scene.

    A scene with no rows gives 0. Unlike a window's maximum, this one can be negative.

    Args:
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: a sparse tensor with features (N, C), in any number of dimensions.
        - Output: a plain tensor (batch_size, C).

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 1], [2, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4], batch_size=3)
        >>> spconv.SparseGlobalMaxPool()(x).tolist()
        [[5.0], [0.0], [-2.0]]
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(False, name)


class SparseGlobalAvgPool(SparseGlobalMaxOrAvgPool):
    """Takes each channel's mean over all the rows of each scene.

    A scene with no rows gives 0. Empty cells do not count.

    Args:
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: a sparse tensor with features (N, C), in any number of dimensions.
        - Output: a plain tensor (batch_size, C).

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> from cvops.compat import spconv
        >>> sites = torch.tensor([[0, 0], [0, 1], [2, 3]])
        >>> features = torch.tensor([[1.0], [5], [-2]])
        >>> x = spconv.SparseConvTensor(features, sites, [4], batch_size=3)
        >>> spconv.SparseGlobalAvgPool()(x).tolist()
        [[3.0], [0.0], [-2.0]]
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(True, name)
