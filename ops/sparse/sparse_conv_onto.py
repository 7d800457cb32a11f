"""Sparse convolution from one given set of sites onto another."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import nn

from cvops.ops.core._arguments import Size, describe
from cvops.ops.points._rows import gather_rows
from cvops.ops.sparse._given_sites import sparse_map_between
from cvops.ops.sparse._layers import per_axis, sites_of
from cvops.ops.sparse._pairs import Filters, Geometry, Pairs, Sites
from cvops.ops.sparse.sparse_modules import SparseModule
from cvops.ops.sparse.sparse_structure import Sparse, SparseConvTensor, successor
from cvops.registry.checks import check_divides

__all__ = ["SparseConvOnto"]


class SparseConvOnto(SparseModule):
    """A sparse convolution whose output sites you choose, by giving it a second sparse tensor.

    `layer(input, target)` computes at each of the target's sites what a dense convolution of the
    input would compute there. A site that no input reaches gets the bias. The layer counts no
    sites, so it never synchronises with the GPU. It takes spconv's sparse tensors too.

    Input rows that share a site are summed, and target rows that share one all get its result. A
    site out of range raises a `ValueError` on the CPU. On a GPU, such a target row is NaN, and such
    an input row makes the whole result NaN.

    Args:
        ndim: the number of spatial axes, from 1 to 4.
        in_channels: the channels of the input's features.
        out_channels: the channels of the result's features.
        kernel_size: the kernel's sides. Like the other sizes, it is one number or one per axis.
        stride: how many of the input's cells one of the target's spans, or the other way round in
            a transposed layer.
        padding: as in a dense convolution. Half of an odd kernel's reach centres it.
        dilation: the spacing of the kernel's taps.
        groups: how many groups the channels form. An output reads only its own group's inputs.
        bias: whether to add a learned bias at each output site.
        transposed: whether it pairs the sites as a transposed convolution does, to upsample.

    Shape:
        - Input: features (N, in_channels) and indices (N, 1 + ndim).
        - Target: indices (M, 1 + ndim), in a grid of any size with the input's batch size. Its
          features are not read.
        - Output: features (M, out_channels), with the target's indices and stored rulebooks.

    State dict:
        - `weight`: `(*kernel_size, in_channels / groups, out_channels)`, as in `SparseConv3d`.
        - `bias`: (out_channels,), unless `bias=False`.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor
        >>> features, sites = torch.tensor([[1.0], [2]]), torch.tensor([[0, 2], [0, 4]])
        >>> x = SparseConvTensor(features, sites, [8], batch_size=1)
        >>> wanted = torch.tensor([[0, 3], [0, 5], [0, 7]])
        >>> layer = SparseConvOnto(1, 1, 1, kernel_size=3, padding=1, bias=False)
        >>> _ = torch.nn.init.ones_(layer.weight)
        >>> layer(x, SparseConvTensor(torch.empty(3, 0), wanted, [8], 1)).features.tolist()
        [[3.0], [2.0], [0.0]]
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        check_divides("groups", groups, "in_channels", in_channels)
        check_divides("groups", groups, "out_channels", out_channels)
        self.ndim, self.groups, self.transposed = ndim, groups, bool(transposed)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis("kernel_size", kernel_size, ndim)
        self.stride = per_axis("stride", stride, ndim)
        self.padding = per_axis("padding", padding, ndim)
        self.dilation = per_axis("dilation", dilation, ndim)
        shape = *self.kernel_size, in_channels // groups, out_channels
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(math.prod(self.weight.shape[:-1]), 1) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: SparseConvTensor, target: Sparse) -> Sparse:
        sites = sites_of(self, input)
        wanted = Sites.of(target.indices, target.batch_size, target.spatial_shape)
        if wanted.batch_size != sites.batch_size:
            raise ValueError(
                f"{type(self).__name__}: target has batch_size {wanted.batch_size}; expected the "
                f"input's, {sites.batch_size}"
            )
        sizes = self.kernel_size, self.stride, self.padding, self.dilation
        table, owners, out_owners = sparse_map_between(
            *sites, wanted.indices, wanted.shape, *sizes, self.transposed
        )
        geometry = Geometry(*sizes, [0] * self.ndim if self.transposed else None)
        pairs = Pairs(table, sites, wanted, geometry, False)
        pairs.owners = owners
        matrices = self.weight.flatten(0, -3)
        features = pairs.convolve(input.features, Filters(matrices, self.bias, self.groups))
        return successor(target, gather_rows(features, out_owners))

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups", "transposed"
        channels = f"{self.ndim}, {self.in_channels}, {self.out_channels}"
        return f"{channels}, {describe(self, *names)}, bias={self.bias is not None}"
