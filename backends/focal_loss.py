"""The launchers of both focal losses, for either native backend."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.backends.memory import new_output
from cvops.backends.native import Launch, as_aligned, as_dense, working_dtype
from cvops.registry import Backend

# The kernels leave this many partial sums at most, each of the same rows on every run.
_PARTIAL_SUMS = 2**13


def register(backend: Backend, launch: Launch) -> None:
    for op, axes in ("sigmoid_focal_loss", 2), ("softmax_focal_loss", 1):
        backend.register(
            op, partial(_forward, launch, op, axes), partial(_backward, launch, op), _refuse
        )


def _problem(
    input: Tensor, target: Tensor, gamma: float, alpha: float, weight: Tensor | None, reduction: str
) -> tuple[Any, ...]:
    """As common/focal_loss.h reads it."""
    weight = None if weight is None else as_dense(weight, working_dtype(input))
    scale = 1 / max(input.shape[0], 1) if reduction == "mean" else 1
    return as_aligned(input), target.contiguous(), weight, [gamma, alpha, scale]


def _forward(launch: Launch, op: str, axes: int, input: Tensor, *args: Any) -> Tensor:
    reduces = args[-1] != "none"
    output = new_output(input, () if reduces else input.shape[:axes])
    sums = input.new_empty(_PARTIAL_SUMS, dtype=torch.float64) if reduces else None
    launch(f"{op}_forward", *_problem(input, *args), sums, output)
    return output


def _backward(launch: Launch, op: str, grad: Tensor, input: Tensor, *args: Any) -> Sequence[Tensor]:
    grad_input = new_output(input, input.shape)
    launch(f"{op}_backward", *_problem(input, *args[:-1]), as_aligned(grad), grad_input)
    return [grad_input]


def _refuse(input: Tensor, *_: Any) -> str | None:
    return "it takes fewer than 2^24 classes" if input.shape[1] >= 2**24 else None
