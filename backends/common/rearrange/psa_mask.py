"""The launcher of `psa_mask`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import double_backward_of_linear, launch, register


def _forward(input: Tensor, psa_type: int, mask_size: Sequence[int]) -> Tensor:
    images, _, height, width = input.shape
    output = new_output(input, (images, height * width, height, width))
    launch(
        "psa_mask_forward", input.contiguous(), output, distributes=bool(psa_type), window=mask_size
    )
    return output


def _backward(
    grad: Tensor, input: Tensor, psa_type: int, mask_size: Sequence[int], _: Any
) -> list[Tensor]:
    grad_input = new_output(input, input.shape)
    launch(
        "psa_mask_backward",
        grad_input,
        grad.contiguous(),
        distributes=bool(psa_type),
        window=mask_size,
    )
    return [grad_input]


register("psa_mask", _forward, _backward, double_backward=double_backward_of_linear(_forward))
