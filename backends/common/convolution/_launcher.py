"""The checks and allocations of deformable convolution that both native backends share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import working_dtype
from cvops.registry import Backend

# A CPU thread keeps the samples of all taps for a tile of positions, which this limit bounds.
_MAX_TAPS = 2**12


class Problem(NamedTuple):
    """The op's arguments. A backend's functions get them only if input and weight have elements."""

    input: Tensor
    offset: Tensor
    mask: Tensor | None
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    deform_groups: int

    @property
    def options(self) -> dict[str, Any]:
        """The kernels' options: what `Shape` in geometry.h cannot infer from the tensors."""
        return {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "deform_groups": self.deform_groups,
        }


class Needs(NamedTuple):
    """Says which gradients are wanted. The bias's gradient is a plain sum, taken in this module."""

    input: bool
    offset: bool
    mask: bool
    weight: bool


# convolve(problem, output) fills the output.
Convolve = Callable[[Problem, Tensor], None]
# gradients(problem, grad, needs) returns a gradient for each field of `Needs`, or None if unwanted.
Gradients = Callable[[Problem, Tensor, Needs], Sequence[Tensor | None]]


def register(backend: Backend, convolve: Convolve, gradients: Gradients) -> None:
    backend.register(
        "deform_conv", partial(_forward, convolve), partial(_backward, gradients), _refuse
    )


def _forward(convolve: Convolve, *args: Any) -> Tensor:
    problem = Problem(*args)
    input, weight, bias = problem.input, problem.weight, problem.bias
    output = new_output(input, (input.shape[0], weight.shape[0], *problem.offset.shape[2:]))
    if input.numel() and weight.numel():
        convolve(problem, output)
    elif bias is None:
        output.zero_()
    else:
        output.movedim(1, -1).copy_(bias)
    return output


def _backward(gradients: Gradients, grad: Tensor, *rest: Any) -> list[Tensor | None]:
    *args, (*needs, needs_bias) = rest
    problem = Problem(*args)
    if any(needs) and problem.input.numel() and problem.weight.numel():
        results = gradients(problem, grad, Needs(*needs))
    else:
        inputs: Any = problem.input, problem.offset, problem.mask, problem.weight
        results = [torch.zeros_like(x) if need else None for x, need in zip(inputs, needs)]
    if not needs_bias:
        return [*results, None]
    return [*results, grad.sum((0, *range(2, grad.dim())), dtype=working_dtype(grad))]


def _refuse(*, input: Tensor, offset: Tensor, weight: Tensor, deform_groups: int) -> str | None:
    """The kernels index an image's pixels, positions and channels in 32 bits, elements in 64."""
    taps = math.prod(weight.shape[2:])
    cells = deform_groups * math.prod([side + 1 for side in input.shape[2:]])
    if cells >= 2**30 or math.prod(offset.shape[2:]) >= 2**30:
        return "it takes fewer than 2^30 positions an image, and as many pixels times deform_groups"
    if taps > _MAX_TAPS or max(input.shape[1], weight.shape[0]) >= 2**18:
        return f"it takes up to {_MAX_TAPS} taps, and fewer than 2^18 channels"
    if offset.shape[-1] * taps * deform_groups >= 2**30:
        return "it takes fewer than 2^30 samples a row of the result"
    return None
