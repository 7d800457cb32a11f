"""Max pooling at a few sites of a grid."""

from __future__ import annotations

from cvops.ops.core._arguments import Size
from cvops.ops.sparse._layers import MaxPool, check_unused
from cvops.ops.sparse.sparse_modules import SparseModule

__all__ = ["SparseMaxPool", "SparseMaxPool2d", "SparseMaxPool3d"]


class SparseMaxPool(SparseModule, MaxPool):
    """The base of the pooling layers. Every input that equals a result gets its whole gradient."""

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
    """The greatest of the inputs under its kernel, at a regular convolution's sites."""

    ndim = 2


class SparseMaxPool3d(_MaxPool):
    """The greatest of the inputs under its kernel, at a regular convolution's sites."""

    ndim = 3
