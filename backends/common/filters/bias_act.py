"""Registers the plans of `bias_act`, and its second derivative."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.native import planned, register
from cvops.registry.tensors import reshaped

_PIECEWISE_LINEAR = "linear", "relu", "lrelu"
# CVOPS_MAX_RANK of the C interface.
_MAX_RANK = 8

_activate, _gradients = planned("bias_act"), planned("bias_act_gradients")


def _around_bias(maps: Tensor, bias: Tensor | None, dim: int) -> Tensor:
    """Merges the axes before the bias's, and those after it, so that the bias's is axis 1."""
    axis, shape = 0 if bias is None else dim % maps.dim(), maps.shape
    return maps.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def _forward(input: Tensor, bias: Tensor | None, dim: int, *options: Any) -> Tensor:
    if input.dim() <= _MAX_RANK:
        return _activate(input, bias, dim, *options)
    return reshaped(_activate(_around_bias(input, bias, dim), bias, 1, *options), input.shape)


def _backward(
    grad: Tensor, input: Tensor, bias: Tensor | None, dim: int, *rest: Any
) -> list[Tensor | None]:
    if input.dim() <= _MAX_RANK:
        grad_input, partial_sums = _gradients(grad, input, bias, dim, *rest)
        return [grad_input, None if partial_sums is None else partial_sums.sum((0, 2))]
    merged = _around_bias(grad, bias, dim), _around_bias(input, bias, dim)
    grad_input, grad_bias = _backward(*merged, bias, 1, *rest)
    return [None if grad_input is None else reshaped(grad_input, input.shape), grad_bias]


def _double_backward(
    cotangents: Sequence[Tensor | None],
    grad: Tensor,
    input: Tensor,
    bias: Any,
    dim: int,
    act: str,
    alpha: float,
    gain: float,
    clamp: float | None,
    needs: Sequence[bool],
) -> list[Tensor | None] | None:
    if act not in _PIECEWISE_LINEAR and any(needs[1:]):
        # The smooth activations have no native second derivative, because the models that take
        # second derivatives do not use them.
        return None
    cotangent, bias_cotangent = cotangents
    if bias_cotangent is not None:
        bias_cotangent = bias_cotangent.to(input.dtype).view(
            -1, *(1,) * (input.dim() - 1 - dim % input.dim())
        )
        cotangent = (
            bias_cotangent.expand_as(input) if cotangent is None else cotangent + bias_cotangent
        )
    if cotangent is None:
        return [None] * 3
    args = input, bias, dim, act, alpha, gain, clamp
    grad_of_grad = _backward(cotangent, *args, (True, False))[0] if needs[0] else None
    return [grad_of_grad, None, torch.zeros_like(bias) if needs[2] else None]


def _refuse(input: Tensor, bias: Tensor | None, *_: Any) -> str | None:
    return (
        "it takes fewer than 2^18 biases" if bias is not None and bias.shape[0] >= 2**18 else None
    )


register("bias_act", _forward, _backward, _refuse, _double_backward)
