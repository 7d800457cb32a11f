from __future__ import annotations

import math

from torch import Tensor

from cvops.backends import roi
from cvops.backends.cpu import backend, launch
from cvops.backends.memory import new_output
from cvops.backends.native import working_dtype
from cvops.registry.tensors import memory_format_of

# Equal to kCacheLine in memory.h: the bytes of a pixel's channels that a thread takes at once.
_LINE_BYTES = 64


def _pool(input: Tensor, boxes: roi.Boxes, output: Tensor) -> None:
    launch("roi_forward", input, *boxes.for_kernels(input), output)


def _gradients(
    grad: Tensor, input: Tensor, boxes: roi.Boxes, of_input: bool, of_offset: bool
) -> tuple[Tensor | None, Tensor | None]:
    grad_input = terms = None
    if of_input:
        grad_input = new_output(input, input.shape, memory_format_of(input))
    if of_offset:
        dtype = working_dtype(input)
        slices = math.ceil(grad.shape[1] * dtype.itemsize / _LINE_BYTES)
        terms = grad.new_empty(slices, *boxes.result_shape, 2, dtype=dtype)
    launch("roi_backward", input, *boxes.for_kernels(input), grad.contiguous(), grad_input, terms)
    return grad_input, terms


roi.register(backend, _pool, _gradients)
