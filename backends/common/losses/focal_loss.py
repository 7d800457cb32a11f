"""The launchers of the sigmoid and softmax focal losses, for both native backends."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_aligned, as_dense, launch, register, working_dtype

# The kernels write at most this many partial sums. Each covers the same rows on every run.
_PARTIAL_SUMS = 2**13


def _launch(
    kernel: str,
    buffers: tuple[Tensor | None, Tensor],
    input: Tensor,
    target: Tensor,
    gamma: float,
    alpha: float,
    weight: Tensor | None,
    reduction: str,
) -> None:
    """Runs one kernel.

    `buffers` is (partial sums, output) in the forward pass, and (grad_output, grad_input) in the
    backward pass.
    """
    weight = None if weight is None else as_dense(weight, working_dtype(input))
    scale = 1 / max(input.shape[0], 1) if reduction == "mean" else 1
    operands = as_aligned(input), target.contiguous(), weight
    launch(kernel, *operands, *buffers, gamma=gamma, alpha=alpha, scale=scale)


def _forward(
    op: str,
    axes: int,
    input: Tensor,
    target: Tensor,
    gamma: float,
    alpha: float,
    weight: Tensor | None,
    reduction: str,
) -> Tensor:
    """`axes` is the rank of the unreduced loss: (N, C) for sigmoid, and (N,) for softmax."""
    reduces = reduction != "none"
    output = new_output(input, () if reduces else input.shape[:axes])
    sums = input.new_empty(_PARTIAL_SUMS, dtype=torch.float64) if reduces else None
    _launch(f"{op}_forward", (sums, output), input, target, gamma, alpha, weight, reduction)
    return output


def _backward(op: str, grad: Tensor, input: Tensor, *rest: Any) -> Sequence[Tensor]:
    *others, _needs = rest
    grad_input = new_output(input, input.shape)
    _launch(f"{op}_backward", (as_aligned(grad), grad_input), input, *others)
    return [grad_input]


def _refuse(input: Tensor, *_: Any) -> str | None:
    return "it takes fewer than 2^24 classes" if input.shape[1] >= 2**24 else None


for _op, _axes in ("sigmoid_focal_loss", 2), ("softmax_focal_loss", 1):
    register(_op, partial(_forward, _op, _axes), partial(_backward, _op), _refuse)
