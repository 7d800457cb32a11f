"""spconv's convolutions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from cvops.compat import _sparse_quirks
from cvops.compat.spconv import _fx
from cvops.compat.spconv._checkpoints import from_layout, saved_layout
from cvops.compat.spconv._voxel_count import CountsVoxels
from cvops.compat.spconv.core import NO_INT8, Activation, ConvAlgo
from cvops.compat.spconv.modules import SparseModule
from cvops.ops.core._arguments import Size
from cvops.ops.sparse import _layers
from cvops.ops.sparse._epilogue import Epilogue
from cvops.ops.sparse._pairs import Geometry
from cvops.ops.sparse._weight_layout import NotesWeightLayout
from cvops.ops.sparse.sparse_structure import Sparse, successor
from cvops.registry.torch_internals import before_loading

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]


def activated(features: Tensor, activation: Activation, slope: float) -> Tensor:
    if activation.name == "ReLU":
        return features.relu()
    if activation.name == "Sigmoid":
        return features.sigmoid()
    return F.leaky_relu(features, slope) if activation.name == "LeakyReLU" else features


def _activate(layer: SparseConvolution, _: Any, result: Sparse) -> Sparse:
    return result.replace_feature(activated(result.features, layer.act_type, layer.act_alpha))


class SparseConvolution(SparseModule, CountsVoxels, NotesWeightLayout, _layers.Convolution):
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
            Submanifold and inverse layers ignore it.
        act_type: an activation to apply last, as a `cumm.tensorview.gemm.Activation`. It may also
            be assigned later.
        act_alpha: the slope of a leaky ReLU below 0.
        act_beta: unused, as in spconv.
        large_kernel_fast_algo: accepted and ignored.
        name: a label, kept as the attribute `name`.
        device: the parameters' device.
        dtype: the parameters' dtype.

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

    _weight_layout = "spconv"
    _outputs_first = True
    act_alpha, act_beta = 0.0, 0.0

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
        act_type: Activation = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(name)
        self.algo, self.fp32_accum = algo, fp32_accum
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        self._set_up(
            ndim, *sizes, groups, bias, subm, output_padding, transposed, inverse, indice_key
        )
        self.weight_shape = list(self._weight_shape())
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        self._count_voxels(record_voxel_count, has_new_sites=not (subm or inverse))
        if saved_layout():
            before_loading(self, SparseConvolution._load_weight_different_layout)
        else:
            self._watch_layout()
        self.to(device=device, dtype=dtype)

    def forward(self, input: Sparse, add_input: Sparse | None = None) -> Sparse:
        """Convolves `input`, and adds the features of `add_input` to the result row by row."""
        if isinstance(input, Proxy):
            added = () if add_input is None else (add_input,)
            return _fx.record_layer(self, SparseConvolution.forward, input, *added)
        result = self._forward_with(input, None)
        if add_input is None:
            return result
        return successor(result, result.features + add_input.features)

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward

    def _forward_with(self, input: Sparse, epilogue: Epilogue | None) -> Sparse:
        if input.features.is_quantized:
            raise NotImplementedError(NO_INT8)
        result = _layers.Convolution._forward_with(self, input, epilogue)
        if self.inverse:  # An entry that was made from spconv's fields has to guess this.
            result.batch_size = input.batch_size
        return result

    @property
    def act_type(self) -> Activation:
        return vars(self).get("act_type", Activation.None_)

    @act_type.setter
    def act_type(self, activation: Activation) -> None:
        # A hook applies it, so that the many layers without one pay nothing.
        vars(self)["act_type"] = activation
        if activation.name != "None_" and "_activates" not in vars(self):
            self._activates = True
            self.register_forward_hook(_activate, prepend=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.act_type = self.act_type  # A pickle of spconv's own has the attribute and no hook.

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def _load_weight_different_layout(
        self, state_dict: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        """Obeys SPCONV_SAVED_WEIGHT_LAYOUT. A pickle of spconv's own names this method."""
        key = f"{prefix}weight"
        if (layout := saved_layout()) and key in state_dict:
            state_dict[key] = from_layout(layout, self, key, state_dict[key])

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
            fp32_accum,
            record_voxel_count,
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
            self.ndim,
            *sizes,
            groups,
            bias,
            True,
            0,
            False,
            False,
            indice_key,
            algo,
            fp32_accum,
            name=name,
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
        super().__init__(
            *sizes,
            bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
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
        record_voxel_count: whether to keep the largest number of output sites that it has made.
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
