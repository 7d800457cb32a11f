from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.filters.upfirdn2d import forward as upfirdn2d
from cvops.registry.tensors import widened


def upsampled(
    input: Tensor,
    filter: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    gain: float,
    flip: bool,
) -> Tensor:
    maps, up = widened(input).contiguous(), int(filter.shape[0]) // 6
    maps = maps if bias is None else maps + bias.to(maps.dtype)[:, None, None]
    return upfirdn2d(maps, filter.detach(), (up, up), (1, 1), padding, flip, gain * up * up)


def forward(
    input: Tensor,
    filter_up: Tensor,
    filter_down: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    gain: float,
    slope: float,
    clamp: float,
    flip: bool,
) -> Tensor:
    u = upsampled(input, filter_up, bias, padding, gain, flip)
    # `leaky_relu` has the other slope at zero, and `clamp` would drop the gradient of a NaN.
    v = u * torch.where(u < 0, u.new_full((), slope), u.new_ones(()))
    del u
    if clamp < 1e38:
        v = torch.where(v.detach().abs() > clamp, v.detach().clamp(-clamp, clamp), v)
    result = upfirdn2d(v, filter_down.detach(), (1, 1), (2, 2), (0, 0, 0, 0), flip, 1.0)
    return result.to(input.dtype).contiguous()


backend.register("filtered_lrelu", forward)
