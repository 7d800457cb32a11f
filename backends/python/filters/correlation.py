from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._fused import is_eager
from cvops.backends.python.core._rows import row_dots
from cvops.backends.python.core._windows import windows
from cvops.registry.tensors import widened

# With fewer channels than this, an index into the rows would cost more than the products do.
_FEW_CHANNELS = 8


def _by_shifts(first: Tensor, second: Tensor, reach: int, dilation: Sequence[int]) -> Tensor:
    (height, width), (dy, dx) = first.shape[2:], dilation
    margins = [reach * dx] * 2 + [reach * dy] * 2
    second, is_inside = F.pad(second, margins), F.pad(first.new_ones(1, height, width), margins) > 0
    planes = []
    for p, q in product(range(2 * reach + 1), repeat=2):
        window = ..., slice(p * dy, p * dy + height), slice(q * dx, q * dx + width)
        planes.append(torch.where(is_inside[window], (first * second[window]).sum(1), 0))
    return torch.stack(planes, 1)


def _by_rows(first: Tensor, second: Tensor, reach: int, dilation: Sequence[int]) -> Tensor:
    """Computes the same for all displacements at once."""
    table, index, keep = windows(second, reach, (dilation[0], dilation[1]))
    (images, _, height, width), shifts = first.shape, (2 * reach + 1) ** 2
    vectors = first.permute(0, 2, 3, 1).reshape(table.shape)
    index, keep = (x.reshape(len(table), shifts) for x in (index, keep))
    dots = torch.where(keep, row_dots(table, index, vectors, keep), 0)
    return dots.view(images, height, width, shifts).permute(0, 3, 1, 2)


def forward(
    input1: Tensor, input2: Tensor, max_displacement: int, dilation: Sequence[int]
) -> Tensor:
    # A traced graph takes one displacement at a time, so that it holds no copy of every window.
    is_worthwhile = is_eager(input1, input2) and input1.shape[1] >= _FEW_CHANNELS
    correlate = _by_rows if is_worthwhile else _by_shifts
    costs = correlate(widened(input1), widened(input2), max_displacement, dilation)
    return costs.to(input1.dtype).clone(memory_format=torch.contiguous_format)


backend.register("correlation", forward)
