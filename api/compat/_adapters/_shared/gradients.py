"""Backward passes for the autograd Functions that projects write themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.registry import operators
from cvops.registry.selection import state


def gradients(op: str, grad: Tensor, *args: Any, needs: Sequence[bool] = ()) -> list[Tensor]:
    """Runs an op's backward pass without its forward pass.

    It returns a gradient for each differentiable argument, which is empty where `needs` is false.
    """
    wanted = list(needs) or [args[i] is not None for i in operators()[op].differentiable]
    backward = getattr(torch.ops.cvops, f"_{op}_backward").default
    results = backward(grad, *args, wanted, state.backend)
    return [results] if isinstance(results, Tensor) else list(results)


def recomputed_gradients(
    function: Callable[..., Tensor], grad: Tensor, inputs: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    """Returns the gradients of `inputs` by running `function(*inputs, *rest)` again.

    It is for a function that is made of several ops, and so has no backward pass of its own.
    """
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        return list(torch.autograd.grad(function(*leaves, *rest), leaves, grad))


def write_into(out: Tensor, result: Tensor) -> None:
    """Copies a result into the caller's tensor, which some callers pass with no elements."""
    (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
