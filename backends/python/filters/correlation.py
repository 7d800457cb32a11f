from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry.tensors import widened


def forward(
    input1: Tensor, input2: Tensor, max_displacement: int, dilation: Sequence[int]
) -> Tensor:
    (height, width), (dy, dx), first = input1.shape[2:], dilation, widened(input1)
    margins = [max_displacement * dx] * 2 + [max_displacement * dy] * 2
    second, is_inside = (
        F.pad(widened(input2), margins),
        F.pad(first.new_ones(1, height, width), margins) > 0,
    )
    planes = []
    for p, q in product(range(2 * max_displacement + 1), repeat=2):
        window = ..., slice(p * dy, p * dy + height), slice(q * dx, q * dx + width)
        planes.append(torch.where(is_inside[window], (first * second[window]).sum(1), 0))
    return torch.stack(planes, 1).to(input1.dtype).clone(memory_format=torch.contiguous_format)


backend.register("correlation", forward)
