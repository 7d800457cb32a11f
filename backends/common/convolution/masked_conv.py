"""The launchers of masked convolution, which runs on the sparse convolution's kernels.

A pass marks the pixels that take part, copies them into rows of channels, runs a sparse convolution
over a rulebook (a table of each output row's source row at each tap), and copies the rows back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_portable, launch, register, working_dtype
from cvops.backends.common.sparse.convolution import (
    as_rows,
    multiply,
    spare_channels,
    weight_gradient,
)

# The host cannot know what fraction of the pixels a mask keeps. This guess only selects a kernel.
_EXPECTED_MASK_DENSITY = 1 / 4
# A rulebook may have as many entries as the input and output have elements together, or this many
# if that is more. A larger one is built and used in pieces.
_MIN_TABLE_LIMIT = 2**22


class _Pixels(NamedTuple):
    """The mapping between the pixels that take part and rows of channels.

    The CPU has rows for those pixels only. CUDA has a row for every pixel, because counting them
    would synchronise.
    """

    slots: Tensor  # This holds each pixel's row, or -1.
    numbers: Tensor  # This holds each row's pixel, or -1.
    sides: Sequence[int]

    @staticmethod
    def of(marks: Tensor, sides: Sequence[int]) -> _Pixels:
        """`marks` holds each pixel's own index, or -1. On the CPU it is overwritten."""
        if marks.is_cuda:
            return _Pixels(marks, marks, sides)
        numbers = marks[marks >= 0]
        marks[numbers] = torch.arange(len(numbers), dtype=marks.dtype, device=marks.device)
        return _Pixels(marks, numbers, sides)

    def rows(self, maps: Tensor, clears_others: bool = False) -> Tensor:
        """Copies maps (N, C, H, W) to rows in the layout of `as_rows`.

        With `clears_others`, CUDA's rows for the pixels that take no part are zeros.
        """
        if (view := maps.permute(0, 2, 3, 1)).is_contiguous():
            rows = view.flatten(0, 2)
            if maps.is_cpu:
                return as_rows(rows[self.slots >= 0])
            return as_rows(rows.where(self.slots[:, None] >= 0, 0) if clears_others else rows)
        maps = as_portable(maps)
        rows = new_output(maps, (len(self.numbers), maps.shape[1] + spare_channels(maps)))
        if clears_others and maps.is_cuda:
            rows.zero_()
        launch("rows_of_pixels", maps, self.slots, rows)
        return rows

    def maps(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """Copies rows back to maps (N, C, H, W). A pixel without a row gets zeros."""
        maps = new_output(rows, shape)
        launch("pixels_of_rows", rows, self.slots, maps)
        return maps


class _Rulebook(NamedTuple):
    """Says which source pixel each tap of each target pixel reads, and builds tables of that."""

    targets: _Pixels
    sources: _Pixels
    kernel: Sequence[int]
    padding: Sequence[int]
    max_entries: int
    whole_table: Tensor | None  # CUDA builds the table up front if it is small enough.

    def mirrored(self) -> _Rulebook:
        """Returns the transposed convolution's rulebook, whose taps are in reverse order."""
        padding = [side - 1 - pad for side, pad in zip(self.kernel, self.padding)]
        return _Rulebook(self.sources, self.targets, self.kernel, padding, self.max_entries, None)

    def table(self, pixels: Tensor, taps: range) -> Tensor:
        if self.whole_table is not None:
            return self.whole_table
        table = pixels.new_empty(size=(len(pixels), len(taps)))
        window = _window(self.targets.sides, self.sources.sides, self.kernel, self.padding)
        launch("masked_table", pixels, self.sources.slots, table, first_tap=taps.start, **window)
        return table

    def multiply(
        self, rows: Tensor, matrices: Tensor, bias: Any, order: Tensor | None, **options: Any
    ) -> Tensor:
        """Convolves as many targets at a time as a table may hold. `order` is used if all fit."""
        pixels, taps = self.targets.numbers, range(len(matrices))
        if len(pixels) <= (band := max(self.max_entries // len(taps), 1)):
            return multiply(rows, matrices, bias, self.table(pixels, taps), order, **options)
        tables = (self.table(each, taps) for each in pixels.split(band))
        return torch.cat([multiply(rows, matrices, bias, x, None, **options) for x in tables])

    def weight_gradient(self, rows: Tensor, grad_rows: Tensor, matrices: Tensor) -> Tensor:
        """Takes a few taps at a time, so that no sum over the pixels is split."""
        pixels, taps = self.targets.numbers, range(len(matrices))
        step = max(self.max_entries // max(len(pixels), 1), 1)
        tables = (self.table(pixels, taps[first : first + step]) for first in taps[::step])
        return torch.cat([weight_gradient(rows, grad_rows, table, matrices) for table in tables])


def _window(
    sides: Sequence[int], source_sides: Sequence[int], kernel: Sequence[int], padding: Sequence[int]
) -> dict[str, Any]:
    return {
        "sides": sides,
        "source_sides": source_sides,
        "kernel_width": kernel[1],
        "padding": padding,
    }


def _rulebook(
    features: Tensor, mask: Tensor, weight: Tensor, padding: Sequence[int]
) -> tuple[_Rulebook, Tensor]:
    """Returns the forward rulebook, and on CUDA the list of the selected pixels."""
    (images, _, *sides), (outputs, _, *kernel) = features.shape, weight.shape
    out_sides = list(mask.shape[1:])
    sizes = images * math.prod(sides), mask.numel(), mask.numel() * mask.is_cuda + 1
    numbers = mask.new_empty(sum(sizes), dtype=torch.int32)
    wanted = (mask if mask.dtype is torch.bool else mask > 0).contiguous()
    max_entries = min(max(features.numel() + outputs * sizes[1], _MIN_TABLE_LIMIT), 2**31 - 1)
    taps, window = math.prod(kernel), _window(out_sides, sides, kernel, padding)
    is_whole = mask.is_cuda and sizes[1] * taps <= max_entries
    table = numbers.new_empty(size=(sizes[1], taps)) if is_whole else None
    launch("mark_masked_pixels", wanted, numbers, table, tap_count=taps, **window)
    read, written, listed = numbers.split_with_sizes(sizes)
    pixels = _Pixels.of(written, out_sides), _Pixels.of(read, sides)
    return _Rulebook(*pixels, kernel, padding, max_entries, table), listed


def _in_one_dtype(features: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, Tensor, Any]:
    """Returns the operands in one dtype, with the weight as (taps, in_channels, out_channels)."""
    dtype = features.dtype
    if weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
        dtype = working_dtype(features)
        features, weight = features.to(dtype), weight.to(dtype)
        bias = bias if bias is None else bias.to(dtype)
    return features, weight.flatten(2).permute(2, 1, 0), bias


def _forward(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Any, padding: Sequence[int]
) -> Tensor:
    rulebook, listed = _rulebook(features, mask, weight, padding)
    maps, matrices, bias = _in_one_dtype(features, weight, bias)
    rows = rulebook.multiply(
        rulebook.sources.rows(maps), matrices, bias, listed, busy_share=_EXPECTED_MASK_DENSITY
    )
    return rulebook.targets.maps(rows, (len(maps), len(weight), *mask.shape[1:])).to(features.dtype)


def _backward(
    grad: Tensor,
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Any,
    padding: Sequence[int],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    rulebook, _ = _rulebook(features, mask, weight, padding)
    maps, matrices, bias = _in_one_dtype(features, weight, bias)
    grad_rows = rulebook.targets.rows(grad.to(maps.dtype), clears_others=True)
    gradients: list[Tensor | None] = [None, None, None]
    if needs[1]:
        grad_matrices = rulebook.weight_gradient(rulebook.sources.rows(maps), grad_rows, matrices)
        gradients[1] = grad_matrices.permute(2, 1, 0).reshape(weight.shape)
    if needs[0]:
        grad_source_rows = rulebook.mirrored().multiply(
            grad_rows, matrices.mT, None, None, mirrored=True
        )
        gradients[0] = rulebook.sources.maps(grad_source_rows, features.shape)
    if needs[2]:
        gradients[2] = grad_rows.sum(0, dtype=working_dtype(grad_rows))[: len(weight)]
    return gradients


def _refuse(*, features: Tensor, mask: Tensor, weight: Tensor) -> str | None:
    taps, (images, _, height, width) = weight.shape[2] * weight.shape[3], features.shape
    if taps > 2**16 or mask.numel() >= 2**31 or images * height * width >= 2**31:
        return "it takes up to 2^16 taps, and fewer than 2^31 pixels"
    return None


register("masked_conv2d", _forward, _backward, _refuse)
