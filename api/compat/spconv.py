"""The sparse layers as `spconv.pytorch` 2.3 has them. `cvops run` offers them under that name.

The options that choose among spconv's own algorithms (`algo`, `fp32_accum` and
`large_kernel_fast_algo`) are accepted, and change nothing: sums are always float32.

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
    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class SparseConvTensor(sparse_structure.SparseConvTensor):
    """`cvops.SparseConvTensor`, with spconv's further arguments."""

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
    """Marks a module to which `SparseSequential` gives the sparse tensor, and not its features."""

    _takes_sparse_tensors = True

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class SparseSequential(SparseModule, _sequential.Sequential):
    """Takes modules, or one `OrderedDict`, and more by name. A plain one gets only the features."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        self._set_up(args, kwargs)


class Identity(nn.Module):
    def forward(self, input: Any) -> Any:
        return input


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


_VOXEL_COUNT = "max_num_voxels_during_training"


def _record_voxel_count(layer: nn.Module) -> None:
    """spconv keeps the most output sites that a layer has had in training, to size its exports."""
    layer.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
    layer.register_forward_hook(_raise_voxel_count)
    before_loading(layer, _supply_voxel_count)


def _raise_voxel_count(layer: nn.Module, _: Any, result: SparseConvTensor) -> None:
    if layer.training:
        getattr(layer, _VOXEL_COUNT).clamp_(min=result.features.shape[0])


def _supply_voxel_count(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """As in spconv, a checkpoint that was made without the option loads too."""
    state_dict.setdefault(prefix + _VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))


class SparseConvolution(SparseModule, _layers.Convolution):
    """`cvops.sparse_conv.SparseConvolution`, with a weight (out, *kernel_size, in)."""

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

    def _weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, *self.kernel_size, self.in_channels

    def _matrices(self, weight: Tensor) -> Tensor:
        if self._is_pointwise():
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
    ) -> None:
        sizes = self.ndim, in_channels, out_channels, kernel_size
        super().__init__(
            *sizes, bias=bias, inverse=True, indice_key=indice_key, algo=algo, name=name
        )


class SparseMaxPool(SparseModule, _sparse_quirks.MaxPool):
    """A stride of None is the kernel's size. It can partner an inverse convolution."""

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
    ndim = 1


class SparseConv2d(_Regular):
    ndim = 2


class SparseConv3d(_Regular):
    ndim = 3


class SparseConv4d(_Regular):
    ndim = 4


class SubMConv1d(_Submanifold):
    ndim = 1


class SubMConv2d(_Submanifold):
    ndim = 2


class SubMConv3d(_Submanifold):
    ndim = 3


class SubMConv4d(_Submanifold):
    ndim = 4


class SparseConvTranspose1d(_Transposed):
    ndim = 1


class SparseConvTranspose2d(_Transposed):
    ndim = 2


class SparseConvTranspose3d(_Transposed):
    ndim = 3


class SparseConvTranspose4d(_Transposed):
    ndim = 4


class SparseInverseConv1d(_Inverse):
    ndim = 1


class SparseInverseConv2d(_Inverse):
    ndim = 2


class SparseInverseConv3d(_Inverse):
    ndim = 3


class SparseInverseConv4d(_Inverse):
    ndim = 4


class SparseMaxPool1d(_MaxPool):
    ndim = 1


class SparseMaxPool2d(_MaxPool):
    ndim = 2


class SparseMaxPool3d(_MaxPool):
    ndim = 3


class SparseMaxPool4d(_MaxPool):
    ndim = 4


def convert_state_dict(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """For a model of spconv's layers, converts a state dict of mmcv's; and the other way round.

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
        ours, mmcvs = (
            (layer.out_channels, *layer.kernel_size, layer.in_channels),
            (*layer.kernel_size, layer.in_channels, layer.out_channels),
        )
        if weight.shape != (mmcvs if is_ours else ours):
            raise ValueError(
                f"convert_state_dict: {key} has shape {tuple(weight.shape)}; "
                f"expected the other form's, {mmcvs if is_ours else ours}"
            )
        if not layer._is_pointwise():
            weight = weight.movedim(-1, 0) if is_ours else weight.movedim(0, -1)
        converted[key] = weight.reshape(ours if is_ours else mmcvs).clone(
            memory_format=torch.contiguous_format
        )
    return converted
