"""Deformable attention. For the fused op, torch takes the softmax and the kernels do the rest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.backends.triton import backend
from cvops.backends.triton.attention import _launcher


def _problem(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    references: Tensor | None = None,
) -> _launcher.Problem:
    if references is not None:
        weights = weights.flatten(3).softmax(3, dtype=torch.float32).view(weights.shape)
        references = references.contiguous()
    tensors = shapes.contiguous(), starts.contiguous(), locations.contiguous(), weights.contiguous()
    _, queries, _, levels, points = weights.shape
    return _launcher.Problem(value, *tensors, references, queries, levels, points)


def _forward(value: Tensor, *others: Tensor) -> Tensor:
    problem = _problem(value.contiguous(), *others)
    batch, _, heads, channels = value.shape
    return _launcher.forward(problem, (batch, problem.queries, heads * channels))


def _backward(grad: Tensor, value: Tensor, *rest: Any) -> list[Tensor | None]:
    *others, needs = rest
    if not any(needs[1:]):  # The values were not saved, and are not read.
        return [_launcher.backward(_problem(value, *others), grad, True, None, None), *[None] * 3]
    problem = _problem(value.contiguous(), *others)
    offsets, weights, references = problem.locations, problem.weights, problem.references
    grad_offsets, grad_weights = torch.empty_like(offsets), torch.empty_like(weights)
    grad_centres = torch.empty_like(offsets, dtype=torch.float32) if any(needs[3:]) else None
    grad_value = _launcher.backward(
        problem, grad, needs[0], grad_offsets, grad_weights, grad_centres
    )
    if references is None:
        return [grad_value, grad_offsets, grad_weights]

    total = grad_weights.mul_(weights).sum((3, 4), keepdim=True)
    grad_logits, grad_references = grad_weights.addcmul_(weights, total, value=-1), None
    if grad_centres is not None:
        if references.shape[3] == 4:
            steps = offsets.float().nan_to_num(0, 0, 0) / (2 * offsets.shape[4])
            grad_centres = torch.cat([grad_centres, grad_centres * steps], 5)
        grad_references = grad_centres.sum((2, 4))
    return [grad_value, grad_offsets, grad_logits, grad_references]


def _refuse(value: Tensor, shapes: Tensor, starts: Tensor, *points: Tensor) -> str | None:
    pixels = torch.sym_max(value.shape[1], points[0].shape[1])
    return _launcher.refusal([value, *points], pixels, value.shape[3], shapes.shape[0])


backend.register("ms_deform_attn", _forward, _backward, _refuse)
backend.register("fused_ms_deform_attn", _forward, _backward, _refuse)
