"""The launcher of `psa_mask`, for either native backend."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from cvops.backends.memory import new_output
from cvops.backends.native import Launch, double_backward_of_linear
from cvops.registry import Backend


def register(backend: Backend, launch: Launch) -> None:
    forward = partial(_forward, launch)
    again = double_backward_of_linear(forward)
    backend.register("psa_mask", forward, partial(_backward, launch), double_backward=again)


def _forward(launch: Launch, input: Tensor, psa_type: int, mask_size: Sequence[int]) -> Tensor:
    images, _, height, width = input.shape
    output = new_output(input, (images, height * width, height, width))
    launch("psa_mask_forward", input.contiguous(), psa_type == 1, *mask_size, output)
    return output


def _backward(
    launch: Launch, grad: Tensor, input: Tensor, psa_type: int, mask_size: Sequence[int], _: Any
) -> list[Tensor]:
    grad_input = new_output(input, input.shape)
    launch("psa_mask_backward", grad_input, psa_type == 1, *mask_size, grad.contiguous())
    return [grad_input]
