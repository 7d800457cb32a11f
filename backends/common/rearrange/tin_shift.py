"""The launcher of `tin_shift`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, double_backward_of_linear, launch, register


def _shift(direction: int, input: Tensor, shift: Tensor) -> Tensor:
    output = new_output(input, input.shape)
    shift = as_dense(shift, torch.int32 if shift.dtype == torch.int32 else torch.int64)
    launch("tin_shift", input.contiguous(), shift, output, direction=direction)
    return output


def _backward(grad: Tensor, input: Tensor, shift: Tensor, _: Any) -> list[Tensor]:
    return [_shift(-1, grad, shift)]


_forward = partial(_shift, 1)
register("tin_shift", _forward, _backward, double_backward=double_backward_of_linear(_forward))
