"""Guided anchoring's classifier on one level, with a mask that selects a tenth of the pixels."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops import masked_conv2d
from cvops.tools.workloads import Workload, edited_neighbours, neighbours
from cvops.tools.workloads.core import _peers


def _arguments(channels: int = 256) -> tuple[Any, ...]:
    sizes = (1, channels, 50, 84), (80, channels, 3, 3), (80,)
    features, weight, bias = (torch.randn(size, requires_grad=True) for size in sizes)
    return features, torch.rand(1, 50, 84) < 0.1, weight, bias, 1


_PEERS = {"mmcv": partial(_peers.mmcv, "masked_conv2d")}

WORKLOADS = {"masked_conv": Workload(masked_conv2d, _arguments, _PEERS, quick=True)}
WORKLOADS |= neighbours(WORKLOADS, "masked_conv", three_channels=partial(_arguments, 3))
WORKLOADS |= edited_neighbours(
    WORKLOADS, "masked_conv", "mask", nowhere=Tensor.zero_, everywhere=lambda x: x.fill_(True)
)
