"""Max and average pooling of sparse tensors, over windows or over whole scenes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from cvops.ops.core._arguments import Size
from cvops.ops.sparse._averages import AvgPool, pool_scenes
from cvops.ops.sparse._layers import MaxPool, check_unused
from cvops.ops.sparse.sparse_modules import SparseModule
from cvops.ops.sparse.sparse_structure import SparseConvTensor

__all__ = [
    "SparseAvgPool",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
]


class SparseMaxPool(SparseModule, MaxPool):
    """Sparse max pooling in any number of dimensions, and the base of the 2-D and 3-D layers.

    An output is each channel's maximum over the input sites under the kernel. Every input that
    equals the maximum gets the whole gradient.

    Args:
        ndim: the number of spatial axes, from 1 to 4.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel between neighbouring outputs.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        subm: whether to keep the input's sites and centre the kernel. The stride must then be 1.

    Shape:
        - Input: features (N, C) and indices (N, 1 + ndim).
        - Output: features (M, C) and sorted indices (M, 1 + ndim), or with `subm` the input's
          indices.

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> features, sites = torch.tensor([[-1.0], [-3]]), torch.tensor([[0, 2], [0, 3]])
        >>> x = SparseConvTensor(features, sites, [8], batch_size=1)
        >>> SparseMaxPool(1, kernel_size=2, stride=2)(x).features.tolist()
        [[-1.0]]
    """

    def __init__(
        self,
        ndim: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        subm: bool = False,
    ) -> None:
        super().__init__()
        self._set_up(ndim, kernel_size, stride, padding, dilation, subm)
        if subm:
            check_unused(type(self).__name__, "a submanifold layer", 1, stride=self.stride)


class _MaxPool(SparseMaxPool):
    def __init__(
        self, kernel_size: Size, stride: Size = 1, padding: Size = 0, dilation: Size = 1
    ) -> None:
        super().__init__(self.ndim, kernel_size, stride, padding, dilation)


class SparseMaxPool2d(_MaxPool):
    """Sparse max pooling in 2-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's maximum over those sites. Empty cells do not count, so a maximum can be negative.
    Every input that equals the maximum gets the whole gradient.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. Unlike in torch's pooling, the default is 1.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.

    Shape:
        - Input: features (N, C) and indices (N, 3), on a grid (H, W).
        - Output: features (M, C) and sorted indices (M, 3). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> x = SparseConvTensor(torch.tensor([[1.0], [5], [-2]]), sites, [4, 4], batch_size=1)
        >>> SparseMaxPool2d(kernel_size=2, stride=2)(x).features.tolist()
        [[5.0], [-2.0]]
    """

    ndim = 2


class SparseMaxPool3d(_MaxPool):
    """Sparse max pooling in 3-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's maximum over those sites. Empty cells do not count, so a maximum can be negative.
    Every input that equals the maximum gets the whole gradient.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. Unlike in torch's pooling, the default is 1.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.

    Shape:
        - Input: features (N, C) and indices (N, 4), on a grid (D, H, W).
        - Output: features (M, C) and sorted indices (M, 4). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> x = SparseConvTensor(torch.tensor([[1.0], [5], [-2]]), sites, [4, 4, 4], batch_size=1)
        >>> SparseMaxPool3d(kernel_size=2, stride=2)(x).features.tolist()
        [[5.0], [-2.0]]
    """

    ndim = 3


class SparseAvgPool(SparseModule, AvgPool):
    """Sparse average pooling in any number of dimensions, and the base of the 2-D and 3-D layers.

    An output is each channel's mean over the input rows under the kernel. Empty cells and
    padding do not count.

    Args:
        ndim: the number of spatial axes, from 1 to 4.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel between neighbouring outputs.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.
        subm: whether to keep the input's sites and centre the kernel. The stride must then be 1.

    Shape:
        - Input: features (N, C) and indices (N, 1 + ndim).
        - Output: features (M, C) and sorted indices (M, 1 + ndim), or with `subm` the input's
          indices.

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> features, sites = torch.tensor([[-1.0], [-3]]), torch.tensor([[0, 2], [0, 3]])
        >>> x = SparseConvTensor(features, sites, [8], batch_size=1)
        >>> SparseAvgPool(1, kernel_size=2, stride=2)(x).features.tolist()
        [[-2.0]]
    """

    def __init__(
        self,
        ndim: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        subm: bool = False,
    ) -> None:
        super().__init__()
        self._set_up(ndim, kernel_size, stride, padding, dilation, subm)
        if subm:
            check_unused(type(self).__name__, "a submanifold layer", 1, stride=self.stride)


class _AvgPool(SparseAvgPool):
    def __init__(
        self, kernel_size: Size, stride: Size = 1, padding: Size = 0, dilation: Size = 1
    ) -> None:
        super().__init__(self.ndim, kernel_size, stride, padding, dilation)


class SparseAvgPool2d(_AvgPool):
    """Sparse average pooling in 2-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's mean over the rows at those sites. Empty cells and padding do not count.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. Unlike in torch's pooling, the default is 1.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.

    Shape:
        - Input: features (N, C) and indices (N, 3), on a grid (H, W).
        - Output: features (M, C) and sorted indices (M, 3). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> x = SparseConvTensor(torch.tensor([[1.0], [5], [-2]]), sites, [4, 4], batch_size=1)
        >>> SparseAvgPool2d(kernel_size=2, stride=2)(x).features.tolist()
        [[3.0], [-2.0]]
    """

    ndim = 2


class SparseAvgPool3d(_AvgPool):
    """Sparse average pooling in 3-D.

    It has an output site wherever its kernel covers at least one input site, and takes each
    channel's mean over the rows at those sites. Empty cells and padding do not count.

    Args:
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: the step of the kernel. Unlike in torch's pooling, the default is 1.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the kernel's taps.

    Shape:
        - Input: features (N, C) and indices (N, 4), on a grid (D, H, W).
        - Output: features (M, C) and sorted indices (M, 4). Each side of the grid becomes
          `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> x = SparseConvTensor(torch.tensor([[1.0], [5], [-2]]), sites, [4, 4, 4], batch_size=1)
        >>> SparseAvgPool3d(kernel_size=2, stride=2)(x).features.tolist()
        [[3.0], [-2.0]]
    """

    ndim = 3


class SparseGlobalMaxPool(SparseModule):
    """Takes each channel's maximum over all the rows of each scene.

    A scene with no rows gives 0. Among equal rows, the first gets the gradient.

    Shape:
        - Input: a sparse tensor with features (N, C), in any number of dimensions.
        - Output: a plain tensor (batch_size, C).

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> sites = torch.tensor([[0, 0], [0, 1], [2, 3]])
        >>> x = SparseConvTensor(torch.tensor([[1.0], [5], [-2]]), sites, [4], batch_size=3)
        >>> SparseGlobalMaxPool()(x).tolist()
        [[5.0], [0.0], [-2.0]]
    """

    def forward(self, input: SparseConvTensor) -> Tensor:
        return pool_scenes(input, "max")

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward


class SparseGlobalAvgPool(SparseModule):
    """Takes each channel's mean over all the rows of each scene.

    A scene with no rows gives 0. Empty cells do not count.

    Shape:
        - Input: a sparse tensor with features (N, C), in any number of dimensions.
        - Output: a plain tensor (batch_size, C).

    State dict:
        It has no keys.

    Example:
        >>> import torch
        >>> sites = torch.tensor([[0, 0], [0, 1], [2, 3]])
        >>> x = SparseConvTensor(torch.tensor([[1.0], [5], [-2]]), sites, [4], batch_size=3)
        >>> SparseGlobalAvgPool()(x).tolist()
        [[3.0], [0.0], [-2.0]]
    """

    def forward(self, input: SparseConvTensor) -> Tensor:
        return pool_scenes(input, "mean")

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward
