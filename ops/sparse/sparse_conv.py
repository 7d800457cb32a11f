"""Sparse convolution layers (Graham et al., 2018; Yan et al., "SECOND", 2018)."""

from __future__ import annotations

from typing import Any, ClassVar

from cvops.ops.core._arguments import Size
from cvops.ops.sparse._layers import Convolution, check_unused
from cvops.ops.sparse._weight_layout import NotesWeightLayout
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


class SparseConvolution(SparseModule, NotesWeightLayout, Convolution):
    """The base of the sparse convolutions, which map one `SparseConvTensor` to another.

    A layer first builds a rulebook, which lists the input row that each tap
    (position in the kernel) brings to each output row. An output is the bias plus the sum of those
    inputs, each multiplied by its tap's matrix. The layer is a regular one unless `subm`,
    `transposed` or `inverse` is set, and at most one of them may be.

    With `groups`, the input and output channels are each cut into that many equal runs, as in
    torch's dense convolution. A layer with `groups=in_channels` is a depthwise one.

    A submanifold layer's stride must be 1, and its kernel is centred whatever the padding. An
    inverse layer takes its stride, padding and dilation from the layer with its `indice_key`.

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
        fused_bn: accepted and ignored. In mmcv it picks another kernel for the same result.

    Shape:
        - Input: features (N, in_channels) and indices (N, 1 + ndim).
        - Output: features (M, out_channels) and indices (M, 1 + ndim). The kind of layer decides
          the M sites.

    State dict:
        - `weight`: `(*kernel_size, in_channels / groups, out_channels)`, which is mmcv's layout.
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> features, sites = torch.tensor([[-1.0], [-3]]), torch.tensor([[0, 2], [0, 3]])
        >>> x = SparseConvTensor(features, sites, [8], batch_size=1)
        >>> SparseConvolution(1, 1, 4, kernel_size=3, padding=1)(x).indices[:, 1].tolist()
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
        fused_bn: bool = False,
    ) -> None:
        super().__init__()
        self.fused_bn = fused_bn
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        self._set_up(
            ndim, *sizes, groups, bias, subm, output_padding, transposed, inverse, indice_key
        )
        self._watch_layout()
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
        groups: int = 1,
    ) -> None:
        sizes = self.ndim, in_channels, out_channels, kernel_size
        super().__init__(*sizes, groups=groups, bias=bias, inverse=True, indice_key=indice_key)


class SparseConv2d(_Regular):
    """A regular sparse convolution in 2-D, usually strided to downsample.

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

    Shape:
        - Input: features (N, in_channels) and indices (N, 3), on a grid (H, W).
        - Output: features (M, out_channels) and sorted indices (M, 3). Each side of the grid
          becomes `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `weight`: (kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> x = SparseConvTensor(torch.ones(3, 1), sites, [4, 4], batch_size=1)
        >>> layer = SparseConv2d(1, 1, kernel_size=2, stride=2, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)
        >>> y.features.tolist(), y.indices.tolist(), y.spatial_shape
        ([[2.0], [1.0]], [[0, 0, 0], [0, 0, 1]], [2, 2])
    """

    ndim = 2


class SparseConv3d(_Regular):
    """A regular sparse convolution in 3-D, usually strided to downsample.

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

    Shape:
        - Input: features (N, in_channels) and indices (N, 4), on a grid (D, H, W).
        - Output: features (M, out_channels) and sorted indices (M, 4). Each side of the grid
          becomes `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `weight`: (kD, kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> x = SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4], batch_size=1)
        >>> layer = SparseConv3d(1, 1, kernel_size=2, stride=2, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)
        >>> y.features.tolist(), y.indices.tolist(), y.spatial_shape
        ([[2.0], [1.0]], [[0, 0, 0, 0], [0, 0, 0, 1]], [2, 2, 2])
    """

    ndim = 3


class SparseConv4d(_Regular):
    """A regular sparse convolution in 4-D, usually strided to downsample.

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

    Shape:
        - Input: features (N, in_channels) and indices (N, 5), on a grid (T, D, H, W).
        - Output: features (M, out_channels) and sorted indices (M, 5). Each side of the grid
          becomes `(side + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    State dict:
        - `weight`: (kT, kD, kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 3]])
        >>> x = SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4, 4], batch_size=1)
        >>> layer = SparseConv4d(1, 1, kernel_size=2, stride=2, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)
        >>> y.features.tolist(), y.indices.tolist(), y.spatial_shape
        ([[2.0], [1.0]], [[0, 0, 0, 0, 0], [0, 0, 0, 0, 1]], [2, 2, 2, 2])
    """

    ndim = 4


class SubMConv2d(_Submanifold):
    """A submanifold sparse convolution in 2-D, which keeps the input's sites.

    It computes a centred convolution at the input's sites only, so the tensor stays as sparse as it
    was however many such layers follow. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: must be 1.
        padding: has no effect, since the kernel is always centred.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name for the rulebook. Layers that have the same key, sites, kernel size and
            dilation build it only once.

    Shape:
        - Input: features (N, in_channels) and indices (N, 3), on a grid (H, W).
        - Output: features (N, out_channels), with the input's indices and grid.

    State dict:
        - `weight`: (kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> x = SparseConvTensor(torch.ones(3, 1), sites, [4, 4], batch_size=1)
        >>> layer = SubMConv2d(1, 1, kernel_size=3, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)  # only the first two sites are neighbours
        >>> y.features.tolist(), torch.equal(y.indices, sites)
        ([[2.0], [2.0], [1.0]], True)
    """

    ndim = 2


class SubMConv3d(_Submanifold):
    """A submanifold sparse convolution in 3-D, which keeps the input's sites.

    It computes a centred convolution at the input's sites only, so the tensor stays as sparse as it
    was however many such layers follow. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: must be 1.
        padding: has no effect, since the kernel is always centred.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name for the rulebook. Layers that have the same key, sites, kernel size and
            dilation build it only once.

    Shape:
        - Input: features (N, in_channels) and indices (N, 4), on a grid (D, H, W).
        - Output: features (N, out_channels), with the input's indices and grid.

    State dict:
        - `weight`: (kD, kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> x = SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4], batch_size=1)
        >>> layer = SubMConv3d(1, 1, kernel_size=3, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)  # only the first two sites are neighbours
        >>> y.features.tolist(), torch.equal(y.indices, sites)
        ([[2.0], [2.0], [1.0]], True)
    """

    ndim = 3


class SubMConv4d(_Submanifold):
    """A submanifold sparse convolution in 4-D, which keeps the input's sites.

    It computes a centred convolution at the input's sites only, so the tensor stays as sparse as it
    was however many such layers follow. See `SparseConvolution` for what these layers share.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: must be 1.
        padding: has no effect, since the kernel is always centred.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        indice_key: a name for the rulebook. Layers that have the same key, sites, kernel size and
            dilation build it only once.

    Shape:
        - Input: features (N, in_channels) and indices (N, 5), on a grid (T, D, H, W).
        - Output: features (N, out_channels), with the input's indices and grid.

    State dict:
        - `weight`: (kT, kD, kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 3]])
        >>> x = SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4, 4], batch_size=1)
        >>> layer = SubMConv4d(1, 1, kernel_size=3, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> y = layer(x)  # only the first two sites are neighbours
        >>> y.features.tolist(), torch.equal(y.indices, sites)
        ([[2.0], [2.0], [1.0]], True)
    """

    ndim = 4


class SparseConvTranspose2d(_Transposed):
    """A transposed sparse convolution in 2-D, which upsamples and creates sites.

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

    Shape:
        - Input: features (N, in_channels) and indices (N, 3), on a grid (H, W).
        - Output: features (M, out_channels) and sorted indices (M, 3). Each side of the grid
          becomes `(side - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + 1`.

    State dict:
        - `weight`: (kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 1]])
        >>> x = SparseConvTensor(torch.ones(1, 1), sites, [2, 2], batch_size=1)
        >>> y = SparseConvTranspose2d(1, 8, kernel_size=2, stride=2)(x)
        >>> y.features.shape, y.indices[0].tolist(), y.spatial_shape
        (torch.Size([4, 8]), [0, 0, 2], [4, 4])
    """

    ndim = 2


class SparseConvTranspose3d(_Transposed):
    """A transposed sparse convolution in 3-D, which upsamples and creates sites.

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

    Shape:
        - Input: features (N, in_channels) and indices (N, 4), on a grid (D, H, W).
        - Output: features (M, out_channels) and sorted indices (M, 4). Each side of the grid
          becomes `(side - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + 1`.

    State dict:
        - `weight`: (kD, kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0, 1]])
        >>> x = SparseConvTensor(torch.ones(1, 1), sites, [2, 2, 2], batch_size=1)
        >>> y = SparseConvTranspose3d(1, 8, kernel_size=2, stride=2)(x)
        >>> y.features.shape, y.indices[0].tolist(), y.spatial_shape
        (torch.Size([8, 8]), [0, 0, 0, 2], [4, 4, 4])
    """

    ndim = 3


class SparseInverseConv2d(_Inverse):
    """An inverse sparse convolution in 2-D, which returns to an earlier layer's input sites.

    It uses the rulebook of its partner, the earlier layer with the same `indice_key`, with inputs
    and outputs exchanged. That restores the partner's input sites in their order, as a U-Net's skip
    connection needs. It has its own weights, and does not restore the features.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: must equal the partner's.
        indice_key: the partner's key.
        bias: whether to add a learned bias at each output site.
        groups: how many groups the channels form. It need not equal the partner's.

    Shape:
        - Input: features (M, in_channels) and indices (M, 3), at the partner's output sites.
        - Output: features (N, out_channels), with the indices (N, 3) and the grid (H, W) of the
          partner's input.

    State dict:
        - `weight`: (kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0, 3]])
        >>> x = SparseConvTensor(torch.ones(3, 1), sites, [4, 4], batch_size=1)
        >>> down = SparseConv2d(1, 8, kernel_size=2, stride=2, indice_key="down")
        >>> y = SparseInverseConv2d(8, 5, kernel_size=2, indice_key="down")(down(x))
        >>> y.features.shape, torch.equal(y.indices, sites)
        (torch.Size([3, 5]), True)
    """

    ndim = 2


class SparseInverseConv3d(_Inverse):
    """An inverse sparse convolution in 3-D, which returns to an earlier layer's input sites.

    It uses the rulebook of its partner, the earlier layer with the same `indice_key`, with inputs
    and outputs exchanged. That restores the partner's input sites in their order, as a U-Net's skip
    connection needs. It has its own weights, and does not restore the features.

    Args:
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: must equal the partner's.
        indice_key: the partner's key.
        bias: whether to add a learned bias at each output site.
        groups: how many groups the channels form. It need not equal the partner's.

    Shape:
        - Input: features (M, in_channels) and indices (M, 4), at the partner's output sites.
        - Output: features (N, out_channels), with the indices (N, 4) and the grid (D, H, W) of the
          partner's input.

    State dict:
        - `weight`: (kD, kH, kW, in_channels / groups, out_channels).
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> sites = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]])
        >>> x = SparseConvTensor(torch.ones(3, 1), sites, [4, 4, 4], batch_size=1)
        >>> down = SparseConv3d(1, 8, kernel_size=2, stride=2, indice_key="down")
        >>> y = SparseInverseConv3d(8, 5, kernel_size=2, indice_key="down")(down(x))
        >>> y.features.shape, torch.equal(y.indices, sites)
        (torch.Size([3, 5]), True)
    """

    ndim = 3
