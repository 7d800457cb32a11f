from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends import roi
from cvops.backends.cpu import backend, launch
from cvops.backends.memory import new_output
from cvops.backends.native import working_dtype
from cvops.registry.tensors import memory_format_of

# The sizes of Line and Quad in line.h: the bytes of a pixel's channels that a thread takes at once.
_LINE_BYTES, _QUAD_BYTES = 64, 16
# Up to this many channels, four at a time are faster than a line that is mostly empty.
_FEW_CHANNELS = 8
# Those kernels copy whole images, which pays up to this many pixels for each bin.
_PIXELS_A_BIN = 64


def _pool(input: Tensor, boxes: roi.Boxes, output: Tensor) -> None:
    kernel = "roi_forward_by_quads" if _suits_quads(input, boxes) else "roi_forward"
    launch(kernel, input, *boxes.for_kernels(input, launch), output)


def _gradients(
    grad: Tensor, input: Tensor, boxes: roi.Boxes, of_input: bool, of_offset: bool
) -> tuple[Tensor | None, Tensor | None]:
    by_quads = _suits_quads(input, boxes)
    grad_input = terms = None
    if of_input:
        grad_input = new_output(input, input.shape, memory_format_of(input))
    if of_offset:
        dtype = working_dtype(input)
        slices = math.ceil(
            grad.shape[1] * dtype.itemsize / (_QUAD_BYTES if by_quads else _LINE_BYTES)
        )
        terms = grad.new_empty(slices, *boxes.result_shape, 2, dtype=dtype)
    kernel = "roi_backward_by_quads" if by_quads else "roi_backward"
    launch(kernel, input, *boxes.for_kernels(input, launch), grad.contiguous(), grad_input, terms)
    return grad_input, terms


def _suits_quads(input: Tensor, boxes: roi.Boxes) -> bool:
    """See roi_quads.cpp."""
    images, channels, height, width = input.shape
    return (
        channels <= _FEW_CHANNELS
        and images * height * width <= _PIXELS_A_BIN * math.prod(boxes.result_shape)
        and boxes.options.kind != roi.Kind.POSITION_SENSITIVE
        and input.dtype != torch.float64
    )


roi.register(backend, _pool, _gradients)
