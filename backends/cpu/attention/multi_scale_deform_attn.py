"""Registers multi-scale deformable attention, plain and fused, with the CPU backend."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from cvops.backends.common.attention._launcher import (
    Gradients,
    backward,
    forward,
    fused_backward,
    softmax_backward,
)
from cvops.backends.common.core.native import working_dtype
from cvops.backends.cpu import backend


def _weights(value: Tensor, logits: Tensor) -> Tensor:
    """Takes the softmax in torch, because a kernel's thread may see only some levels of a head."""
    return logits.flatten(3).to(working_dtype(value)).softmax(-1).view(logits.shape)


def _forward_from_logits(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    offsets: Tensor,
    logits: Tensor,
    references: Tensor,
) -> Tensor:
    return forward(value, shapes, starts, offsets, _weights(value, logits), references)


def _backward_from_logits(
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    offsets: Tensor,
    logits: Tensor,
    needs: Sequence[bool],
    references: Tensor,
) -> Gradients:
    weights = _weights(value, logits)
    *others, grad_weights = backward(
        grad, value, shapes, starts, offsets, weights, needs, references
    )
    return [
        *others,
        grad_weights if grad_weights is None else softmax_backward(grad_weights, weights),
    ]


def _refuse(value: Tensor, *_: Tensor) -> str | None:
    return "it takes fewer than 2^30 pixels an image" if value.shape[1] >= 2**30 else None


backend.register("ms_deform_attn", forward, backward, _refuse)
backend.register(
    "fused_ms_deform_attn",
    _forward_from_logits,
    partial(fused_backward, backward, _backward_from_logits),
    _refuse,
)
