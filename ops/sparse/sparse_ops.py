"""Rulebooks in mmcv's format, a list of pairs per tap, for code that bypasses the layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.ops.core._arguments import Size
from cvops.ops.sparse._layers import check_unused, per_axis
from cvops.ops.sparse._pairs import Geometry, Pairs, Sites
from cvops.ops.sparse._tables import Ints

__all__ = ["get_conv_output_size", "get_deconv_output_size", "get_indice_pairs"]


def get_conv_output_size(
    input_size: Ints, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> list[int]:
    """Returns the grid of a regular convolution's result. Each argument has one entry per axis."""
    return Geometry(kernel_size, stride, padding, dilation).out_shape(input_size)


def get_deconv_output_size(
    input_size: Ints,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    output_padding: Ints,
) -> list[int]:
    """Returns the grid of a transposed convolution's result, as `conv_transpose` sizes it."""
    return Geometry(kernel_size, stride, padding, dilation, output_padding).out_shape(input_size)


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Ints,
    ksize: Size = 3,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    out_padding: Size = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Builds a layer's rulebook in mmcv's format, for the functions of `sparse_functional`.

    Args:
        indices: (N, 1 + n) integers: each row's batch index, and then its n coordinates.
        batch_size: the number of scenes.
        spatial_shape: the n sides of the grid.
        ksize: the kernel's sides, whose product is the number of taps, K.
        stride: the kernel's step. It must be 1 with `subm`.
        padding: the empty cells added at both ends of each axis.
        dilation: the spacing of the taps.
        out_padding: the cells added at the far end of each axis of a transposed layer's result.
        subm: whether the layer is a submanifold one.
        transpose: whether it is a transposed one.
        grid: mmcv's scratch memory, which is ignored.

    Returns:
        Three int32 tensors. They are the output sites (M, 1 + n), each tap's input and output rows
        (K, 2, N) padded with -1, and each tap's number of pairs (K,).
    """
    given = {"ksize": ksize, "stride": stride, "padding": padding, "dilation": dilation}
    given |= {"out_padding": out_padding} if transpose else {}
    geometry = Geometry(*(per_axis(name, x, len(spatial_shape)) for name, x in given.items()))
    if subm:
        check_unused("get_indice_pairs", "a submanifold layer", 1, stride=list(geometry.stride))
    if not transpose:
        more = per_axis("out_padding", out_padding, len(spatial_shape))
        check_unused("get_indice_pairs", "a layer that is not transposed", 0, out_padding=more)
    found = Pairs.find(Sites.of(indices, batch_size, spatial_shape), geometry, subm)
    return found.outputs.indices.int(), *pair_lists(found)


def pair_lists(found: Pairs) -> tuple[Tensor, Tensor]:
    """Returns each tap's input and output rows (K, 2, N), and its number of pairs (K,)."""
    subm = found.is_submanifold
    # Even where rows share a site, a tap has at most one input for each output of a submanifold
    # layer, and at most one output for each input of another layer. The lists are built from that
    # side.
    partners = found.table if subm else found.reversed().table
    if not subm and found.owners is not None:
        partners = partners[found.owners]
    rows = (partners.T < 0).to(torch.uint8).argsort(dim=1, stable=True)
    partners = partners.T.gather(1, rows)
    rows = torch.where(partners < 0, -1, rows.int())
    pairs = torch.stack([partners, rows] if subm else [rows, partners], 1).clamp(min=-1)
    return pairs.contiguous(), (rows >= 0).sum(1, dtype=torch.int32)
