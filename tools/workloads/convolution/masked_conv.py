"""Guided anchoring's classifier on one level, where a tenth of the positions are wanted."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from cvops import masked_conv2d
from cvops.tools.workloads import Workload
from cvops.tools.workloads.core import _peers


def _arguments() -> tuple[Any, ...]:
    sizes = (1, 256, 50, 84), (80, 256, 3, 3), (80,)
    features, weight, bias = (torch.randn(size, requires_grad=True) for size in sizes)
    return features, torch.rand(1, 50, 84) < 0.1, weight, bias, 1


_PEERS = {"mmcv": partial(_peers.mmcv, "masked_conv2d")}

WORKLOADS = {"masked_conv": Workload(masked_conv2d, _arguments, _PEERS, quick=True)}
