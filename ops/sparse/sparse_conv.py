"""Convolution at a few sites of a grid (Graham et al., 2018; Yan et al., "SECOND", 2018)."""

from __future__ import annotations

from typing import Any, ClassVar

from cvops.ops.core._arguments import Size
from cvops.ops.sparse._layers import Convolution, check_unused
from cvops.ops.sparse.sparse_modules import SparseModule

__all__ = [
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvolution",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]


class SparseConvolution(SparseModule, Convolution):
    """The base of the sparse convolutions, which map a `SparseConvTensor` to another.

    Args:
        kernel_size, stride, padding, dilation, output_padding: as in torch, for `ndim` axes. A
            submanifold layer's stride must be 1, and its kernel is centred whatever the padding.
            An inverse layer takes all but the kernel's size from its partner.
        groups: must be 1.
        subm, transposed, inverse: its kind, if it is not a regular one.
        indice_key: under which its pairs are stored, for later layers on the same sites.
        fused_bn: in mmcv it picks another kernel for the same result. Here it changes nothing.

    Its `weight` is (*kernel_size, in_channels, out_channels).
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
        fused_bn: bool = False,
    ) -> None:
        super().__init__()
        self.fused_bn = fused_bn
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        self._set_up(
            ndim, *sizes, groups, bias, subm, output_padding, transposed, inverse, indice_key
        )
        name = type(self).__name__
        if subm + transposed + inverse > 1:
            raise ValueError(f"{name}: expected at most one of subm, transposed and inverse")
        if subm:
            check_unused(name, "a submanifold layer", 1, stride=self.stride)
        if inverse:
            check_unused(name, "an inverse layer", 1, stride=self.stride, dilation=self.dilation)
            check_unused(name, "an inverse layer", 0, padding=self.padding)
        if not transposed:
            kind = "a layer that is not transposed"
            check_unused(name, kind, 0, output_padding=self.output_padding)


class _Regular(SparseConvolution):
    _kind: ClassVar[dict[str, Any]] = {}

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
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(self.ndim, *sizes, groups, bias, indice_key=indice_key, **self._kind)


class _Submanifold(_Regular):
    _kind: ClassVar = {"subm": True}


class _Transposed(_Regular):
    _kind: ClassVar = {"transposed": True}


class _Inverse(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        indice_key: str | None = None,
        bias: bool = True,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size
        super().__init__(self.ndim, *sizes, bias=bias, inverse=True, indice_key=indice_key)


class SparseConv2d(_Regular):
    """It has a site wherever its kernel meets one."""

    ndim = 2


class SparseConv3d(_Regular):
    """It has a site wherever its kernel meets one."""

    ndim = 3


class SparseConv4d(_Regular):
    """It has a site wherever its kernel meets one."""

    ndim = 4


class SubMConv2d(_Submanifold):
    """It keeps the input's sites and rows. Its kernel is centred, and its stride must be 1."""

    ndim = 2


class SubMConv3d(_Submanifold):
    """It keeps the input's sites and rows. Its kernel is centred, and its stride must be 1."""

    ndim = 3


class SubMConv4d(_Submanifold):
    """It keeps the input's sites and rows. Its kernel is centred, and its stride must be 1."""

    ndim = 4


class SparseConvTranspose2d(_Transposed):
    """It has a site wherever one of the input reaches."""

    ndim = 2


class SparseConvTranspose3d(_Transposed):
    """It has a site wherever one of the input reaches."""

    ndim = 3


class SparseInverseConv2d(_Inverse):
    """It returns to the sites and rows that the layer with its key started from."""

    ndim = 2


class SparseInverseConv3d(_Inverse):
    """It returns to the sites and rows that the layer with its key started from."""

    ndim = 3
