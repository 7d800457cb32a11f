"""spconv 1's convolutions, which its programs take from the top package.

They differ from spconv 2's in their weight, (*kernel_size, I, O), and in how they reuse a key.
mmcv's layers are a copy of them, so these compute what mmcv's do, and load spconv 1's checkpoints
unchanged. The options `use_hash` and `algo` choose among spconv's algorithms, and are ignored.
"""

from __future__ import annotations

from typing import Any

from cvops.compat import _sparse_quirks
from cvops.compat.spconv.modules import SparseModule
from cvops.ops.core._arguments import Size
from cvops.ops.sparse._weight_layout import NotesWeightLayout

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


class SparseConvolution(SparseModule, NotesWeightLayout, _sparse_quirks.Convolution):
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
        use_hash: bool = False,
        algo: Any = None,
    ) -> None:
        super().__init__()
        if groups != 1:
            raise ValueError(f"groups is {groups}; expected 1, or a layer from spconv.pytorch")
        self.fused_bn, self.use_hash, self.algo = fused_bn, use_hash, algo
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        self._set_up(
            ndim, *sizes, groups, bias, subm, output_padding, transposed, inverse, indice_key
        )
        self._watch_layout()


class _Regular(SparseConvolution):
    subm = transposed = False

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
        use_hash: bool = False,
        algo: Any = None,
    ) -> None:
        sizes = self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(
            *sizes,
            groups,
            bias,
            subm=self.subm,
            transposed=self.transposed,
            indice_key=indice_key,
            use_hash=use_hash,
            algo=algo,
        )


class _Inverse(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        indice_key: str,
        bias: bool = True,
        algo: Any = None,
    ) -> None:
        sizes = self.ndim, in_channels, out_channels, kernel_size
        super().__init__(*sizes, bias=bias, inverse=True, indice_key=indice_key, algo=algo)


class SparseConv2d(_Regular):
    ndim = 2


class SparseConv3d(_Regular):
    ndim = 3


class SparseConv4d(_Regular):
    ndim = 4


class SubMConv2d(_Regular):
    ndim, subm = 2, True


class SubMConv3d(_Regular):
    ndim, subm = 3, True


class SubMConv4d(_Regular):
    ndim, subm = 4, True


class SparseConvTranspose2d(_Regular):
    ndim, transposed = 2, True


class SparseConvTranspose3d(_Regular):
    ndim, transposed = 3, True


class SparseInverseConv2d(_Inverse):
    ndim = 2


class SparseInverseConv3d(_Inverse):
    ndim = 3
