"""mmcv's lists of pairs, for code below its layers. The layers themselves use tables."""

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
    return Geometry(kernel_size, stride, padding, dilation).out_shape(input_size)


def get_deconv_output_size(
    input_size: Ints,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    output_padding: Ints,
) -> list[int]:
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
    """The output sites; each tap's input and output rows (K, 2, N), padded with -1; the counts."""
    given = {"ksize": ksize, "stride": stride, "padding": padding, "dilation": dilation}
    given |= {"out_padding": out_padding} if transpose else {}
    geometry = Geometry(*(per_axis(name, x, len(spatial_shape)) for name, x in given.items()))
    if subm:
        check_unused("get_indice_pairs", "a submanifold layer", 1, stride=list(geometry.stride))
    if not transpose:
        more = per_axis("out_padding", out_padding, len(spatial_shape))
        check_unused("get_indice_pairs", "a layer that is not transposed", 0, out_padding=more)
    found = Pairs.find(Sites.of(indices, batch_size, spatial_shape), geometry, subm)
    # Rows may share a site. A tap then still has one input for each output of a submanifold
    # layer, and one output for each input of the others.
    partners = found.table if subm else found.reversed().table
    if not subm and found.owners is not None:
        partners = partners[found.owners]
    rows = (partners.T < 0).to(torch.uint8).argsort(dim=1, stable=True)
    partners = partners.T.gather(1, rows)
    rows = torch.where(partners < 0, -1, rows.int())
    pairs = torch.stack([partners, rows] if subm else [rows, partners], 1).clamp(min=-1)
    return found.outputs.indices.int(), pairs.contiguous(), (rows >= 0).sum(1, dtype=torch.int32)
