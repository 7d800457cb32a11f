"""The launchers of the masked convolution, which runs on the sparse one's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_portable, launch, register, working_dtype
from cvops.backends.common.sparse.moving import (
    as_rows,
    convolution_backward,
    multiply,
    spare_channels,
)

# Of the pixels, that a mask keeps. The host cannot know, and it only chooses a kernel.
_USUAL_SHARE = 1 / 4


class _Pixels(NamedTuple):
    """The pixels that take part, as rows of channels.

    The CPU has rows for these alone. CUDA has one for every pixel, as counting would make it wait.
    """

    slots: Tensor  # each pixel's row, or -1
    row_count: int

    def packed(self) -> _Pixels:
        is_used = self.slots >= 0
        return _Pixels(is_used.cumsum(0, dtype=torch.int32) * is_used - 1, int(is_used.sum()))

    def rows(self, maps: Tensor, clears_others: bool = False) -> Tensor:
        """In the form of `as_rows`."""
        if (view := maps.permute(0, 2, 3, 1)).is_contiguous():
            rows = view.flatten(0, 2)
            if maps.is_cpu:
                return as_rows(rows[self.slots >= 0])
            return as_rows(rows.where(self.slots[:, None] >= 0, 0) if clears_others else rows)
        maps = as_portable(maps)
        rows = new_output(maps, (self.row_count, maps.shape[1] + spare_channels(maps)))
        if clears_others and maps.is_cuda:
            rows.zero_()
        launch("rows_of_pixels", maps, self.slots, rows)
        return rows

    def maps(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        maps = new_output(rows, shape)
        launch("pixels_of_rows", rows, self.slots, maps)
        return maps


def _pairs(
    features: Tensor, mask: Tensor, weight: Tensor, padding: Sequence[int]
) -> tuple[_Pixels, _Pixels, Tensor, Tensor]:
    """The inputs, the outputs, the table of their pairs, and CUDA's list of the wanted rows."""
    (images, _, height, width), (*_, down, across) = features.shape, weight.shape
    sizes = images * height * width, mask.numel(), mask.numel() + 1
    table = mask.new_empty(size=(sizes[1], down * across), dtype=torch.int32)
    numbers = table.new_empty(sum(sizes))
    wanted = (mask if mask.dtype is torch.bool else mask > 0).contiguous()
    options = {"sides": (height, width), "across": across, "padding": padding}
    launch("masked_table", wanted, table, numbers, **options)
    read, written, listed = numbers.split_with_sizes(sizes)
    inputs, outputs = _Pixels(read, sizes[0]), _Pixels(written, sizes[1])
    if mask.is_cpu:
        inputs, outputs = inputs.packed(), outputs.packed()
        table = F.pad(inputs.slots, (0, 1), value=-1)[table[wanted.flatten()]]
    return inputs, outputs, table, listed


def _in_one_dtype(features: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, Tensor, Any]:
    """With the weight as a matrix for each tap."""
    dtype = features.dtype
    if weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
        dtype = working_dtype(features)
        features, weight = features.to(dtype), weight.to(dtype)
        bias = bias if bias is None else bias.to(dtype)
    return features, weight.flatten(2).permute(2, 1, 0), bias


def _forward(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Any, padding: Sequence[int]
) -> Tensor:
    inputs, outputs, table, listed = _pairs(features, mask, weight, padding)
    maps, matrices, bias = _in_one_dtype(features, weight, bias)
    rows = multiply(inputs.rows(maps), matrices, bias, table, listed, busy_share=_USUAL_SHARE)
    return outputs.maps(rows, (len(maps), len(weight), *mask.shape[1:])).to(features.dtype)


def _backward(
    grad: Tensor,
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Any,
    padding: Sequence[int],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    inputs, outputs, table, _ = _pairs(features, mask, weight, padding)
    maps, matrices, bias = _in_one_dtype(features, weight, bias)
    upstream = outputs.rows(grad.to(maps.dtype), clears_others=True)
    rows = inputs.rows(maps) if needs[1] else maps.new_empty(inputs.row_count, 0)
    of_rows, of_matrices, of_bias = convolution_backward(
        upstream, rows, matrices, bias, table, None, False, needs
    )
    return [
        None if of_rows is None else inputs.maps(of_rows, features.shape),
        None if of_matrices is None else of_matrices.permute(2, 1, 0).reshape(weight.shape),
        None if of_bias is None else of_bias[: len(weight)],
    ]


def _refuse(features: Tensor, mask: Tensor, weight: Tensor, *options: Any) -> str | None:
    taps, (images, _, height, width) = weight.shape[2] * weight.shape[3], features.shape
    if taps > 2**16 or mask.numel() * taps >= 2**31 or images * height * width >= 2**31:
        return "it takes up to 2^16 taps, and fewer than 2^31 pixels times taps"
    return None


register("masked_conv2d", _forward, _backward, _refuse)
