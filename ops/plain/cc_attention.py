"""Attention along each pixel's row and column (Huang et al., "CCNet", 2019)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

__all__ = ["CrissCrossAttention"]


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


class CrissCrossAttention(nn.Module):
    """CCNet's attention, in which each pixel attends to the pixels of its own row and column.

    Three 1 x 1 convolutions make the queries, keys and values. The attended values are multiplied
    by a learned factor and added to the input. That factor starts at 0, so a new layer is the
    identity.

    Args:
        in_channels: C, the channels of the input and of the result. Queries and keys have C // 8.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, C, H, W).

    State dict:
        `weight` and `bias` of `query_conv`, `key_conv` and `value_conv`, and the scalar
        `gamma.scale`.

    Example:
        >>> import torch
        >>> x = torch.randn(1, 16, 4, 5)
        >>> torch.equal(CrissCrossAttention(16)(x), x)
        True
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.query_conv = nn.Conv2d(in_channels, in_channels // 8, 1)
        self.key_conv = nn.Conv2d(in_channels, in_channels // 8, 1)
        self.value_conv = nn.Conv2d(in_channels, in_channels, 1)
        self.gamma = _Scale()

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.query_conv(x), self.key_conv(x), self.value_conv(x)
        rows = torch.arange(x.shape[2], device=x.device)
        # A pixel lies in both its row and its column, so the column leaves it out.
        is_itself = rows[:, None, None] == rows
        down = torch.einsum("ncyx,ncvx->nyxv", query, key).masked_fill(is_itself, -torch.inf)
        across = torch.einsum("ncyx,ncyu->nyxu", query, key)
        down, across = torch.cat([down, across], 3).softmax(3).split(list(x.shape[2:]), 3)
        attended = torch.einsum("nyxv,ncvx->ncyx", down, value) + torch.einsum(
            "nyxu,ncyu->ncyx", across, value
        )
        return (x + self.gamma(attended)).contiguous()
