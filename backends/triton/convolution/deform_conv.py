"""2-D deformable convolution: a bilinear im2col in Triton, and torch's matrix products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.triton import backend
from cvops.backends.triton.core.launch import (
    LazyKernels,
    atomics_refusal,
    ceil_div,
    dtype_refusal,
    launch,
    tile_shape,
    zeros_for_atomics,
)
from cvops.registry.tensors import memory_format_of

kernels = LazyKernels("convolution._kernels")
# A large call is split into chunks, each with up to this many elements of the im2col matrix.
_CHUNK = 2**26


class _Layer(NamedTuple):
    """What a kernel is compiled for."""

    channels: int
    group_channels: int
    deform_groups: int
    shared_channels: int  # These are the channels of a deformable group, which share offsets.
    taps: int
    kernel_width: int
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    tile_rows: int
    tile_channels: int


class _Convolution:
    """Holds what the chunks of a call share."""

    def __init__(
        self,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None,
        weight: Tensor,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        deform_groups: int,
    ) -> None:
        self.images, channels, height, width = input.shape
        outputs, inputs, rows, columns = weight.shape
        self.positions = offset.shape[2] * offset.shape[3]
        self.sides = height, width, self.positions, offset.shape[3]
        self.geometry = offset.contiguous(), None if mask is None else mask.contiguous()
        self.filters = weight.movedim(1, 3).reshape(
            groups, outputs // groups, rows * columns * inputs
        )
        window = rows * columns, columns, tuple(stride), tuple(padding), tuple(dilation)
        self.layer = _Layer(
            channels, inputs, deform_groups, channels // deform_groups, *window, 0, 0
        )

    def chunks(self, maps: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Splits the result or its gradient into whole images, or into parts of one image.

        For each chunk, it yields the first position, that part of `maps` as (O, images, positions),
        and room for its im2col matrices as (groups, positions, columns).
        """
        groups, _, depth = self.filters.shape
        most = max(_CHUNK // max(groups * depth, maps.shape[1], self.layer.deform_groups), 1)
        images, positions = max(most // self.positions, 1), min(most, self.positions)
        room = maps.new_empty(min(images, self.images) * positions, groups, depth).transpose(0, 1)
        maps = maps.flatten(2).transpose(0, 1)
        for image in range(0, self.images, images):
            for position in range(0, self.positions, positions):
                part = maps[:, image : image + images, position : position + positions]
                count = part.shape[1] * part.shape[2]
                yield image * self.positions + position, part, room[:, :count]

    def run(self, kernel: Any, first: int, input: Tensor, columns: Tensor, *gradients: Any) -> None:
        rows, block = tile_shape(self.layer.shared_channels, input, has_atomics=bool(gradients))
        layer, count = self.layer._replace(tile_rows=rows, tile_channels=block), columns.shape[1]
        grid = (ceil_div(count * layer.deform_groups, rows),)
        tensors = input, *self.geometry, columns, *gradients
        launch(kernel, grid, *tensors, first, count, *self.sides, layer)


def _forward(
    input: Tensor, offset: Tensor, mask: Any, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    convolution = _Convolution(input, offset, mask, weight, *options)
    filters, input = convolution.filters, input.movedim(1, 3).contiguous()
    output = input.new_empty(len(input), len(weight), *offset.shape[2:])
    for first, part, columns in convolution.chunks(output):
        convolution.run(kernels.im2col, first, input, columns)
        if bias is None:
            product = torch.bmm(filters, columns.mT)
        else:
            product = torch.baddbmm(bias.view(*filters.shape[:2], 1), filters, columns.mT)
        part.copy_(product.view(part.shape))
    return output


def _backward(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Any, weight: Tensor, _bias: Any, *rest: Any
) -> list[Tensor | None]:
    *options, (needs_input, needs_offset, needs_mask, needs_weight, needs_bias) = rest
    convolution = _Convolution(input, offset, mask, weight, *options)
    filters, maps = convolution.filters, input.movedim(1, 3)
    if needs_offset or needs_mask or needs_weight:  # Otherwise the values were not saved.
        maps = maps.contiguous()
    grad_maps = zeros_for_atomics(maps) if needs_input else None
    grad_offset = offset.new_empty(offset.shape) if needs_offset else None
    grad_mask = mask.new_empty(mask.shape) if needs_mask else None
    grad_filters = filters.new_zeros(filters.shape, dtype=torch.float32) if needs_weight else None
    for first, part, columns in convolution.chunks(grad):
        part = part.reshape(*filters.shape[:2], columns.shape[1])
        if grad_filters is not None:
            convolution.run(kernels.im2col, first, maps, columns)
            grad_filters += torch.bmm(part, columns)
        if needs_input or needs_offset or needs_mask:
            torch.bmm(part.mT, filters, out=columns)
            convolution.run(kernels.col2im, first, maps, columns, grad_maps, grad_offset, grad_mask)

    grad_input = grad_weight = None
    if grad_maps is not None:
        grad_input = grad_maps.movedim(3, 1).to(input.dtype, memory_format=memory_format_of(input))
    if grad_filters is not None:
        grad_weight = grad_filters.view(weight.movedim(1, 3).shape).movedim(3, 1)
    grad_bias = grad.sum((0, 2, 3), dtype=torch.float32) if needs_bias else None
    return [grad_input, grad_offset, grad_mask, grad_weight, grad_bias]


def _refuse(*, input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor) -> str | None:
    if input.dim() != 4:
        return "it takes 2-D maps, not volumes"
    if input.shape[1] * weight.shape[2] * weight.shape[3] > 2**30:
        return "it takes up to 2^30 for the input's channels times the kernel's taps"
    return dtype_refusal(input, offset, mask) or atomics_refusal()


backend.register("deform_conv", _forward, _backward, _refuse)
