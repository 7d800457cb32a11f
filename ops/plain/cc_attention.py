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
    """Adds to (N, C, H, W) what each pixel attends to, times a factor that starts at 0."""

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
        is_itself = rows[:, None, None] == rows
        down = torch.einsum("ncyx,ncvx->nyxv", query, key).masked_fill(is_itself, -torch.inf)
        across = torch.einsum("ncyx,ncyu->nyxu", query, key)
        down, across = torch.cat([down, across], 3).softmax(3).split(list(x.shape[2:]), 3)
        attended = torch.einsum("nyxv,ncvx->ncyx", down, value) + torch.einsum(
            "nyxu,ncyu->ncyx", across, value
        )
        return (x + self.gamma(attended)).contiguous()
