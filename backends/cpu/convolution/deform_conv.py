"""Registers deformable convolution with the CPU backend. Each pass is one native call."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.convolution._launcher import Needs, Problem, register
from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, working_dtype
from cvops.backends.cpu import backend
from cvops.registry.tensors import in_nearest_format, memory_format_of


def _widened(problem: Problem, *more: Tensor | None) -> list[Tensor | None]:
    """Returns the offset, mask, weight and any more tensors, contiguous in the working dtype."""
    dtype, tensors = (
        working_dtype(problem.input),
        (problem.offset, problem.mask, problem.weight, *more),
    )
    return [None if each is None else as_dense(each, dtype) for each in tensors]


def _convolve(problem: Problem, output: Tensor) -> None:
    operands = in_nearest_format(problem.input), *_widened(problem, problem.bias)
    launch("deform_conv_forward", *operands, output, **problem.options)


def _gradients(problem: Problem, grad: Tensor, needs: Needs) -> list[Tensor | None]:
    operands = in_nearest_format(problem.input), *_widened(problem)
    layouts = memory_format_of(problem.input), *[torch.contiguous_format] * 3
    results = [
        new_output(x, x.shape, layout) if need and x is not None else None
        for x, need, layout in zip(operands, needs, layouts)
    ]
    launch("deform_conv_backward", *operands, in_nearest_format(grad), *results, **problem.options)
    return results


register(backend, _convolve, _gradients)
