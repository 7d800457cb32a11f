"""The launcher of `tin_shift`, for either native backend."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.backends.memory import new_output
from cvops.backends.native import Launch, as_dense, double_backward_of_linear
from cvops.registry import Backend


def register(backend: Backend, launch: Launch) -> None:
    forward = partial(_shift, launch, 1)
    again = double_backward_of_linear(forward)
    backend.register("tin_shift", forward, partial(_backward, launch), double_backward=again)


def _shift(launch: Launch, direction: int, input: Tensor, shift: Tensor) -> Tensor:
    output = new_output(input, input.shape)
    shift = as_dense(shift, torch.int32 if shift.dtype == torch.int32 else torch.int64)
    launch("tin_shift", input.contiguous(), shift, direction, output)
    return output


def _backward(launch: Launch, grad: Tensor, input: Tensor, shift: Tensor, _: Any) -> list[Tensor]:
    return [_shift(launch, -1, grad, shift)]
