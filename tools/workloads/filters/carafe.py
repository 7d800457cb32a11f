"""CARAFE as the last upsampling in the feature pyramid of two 800 x 1344 images."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from cvops import carafe
from cvops.tools.workloads import Workload, neighbours
from cvops.tools.workloads.core import _peers


def _arguments(
    height: int, width: int, channels: int = 256, side: int = 5, batch: int = 2
) -> tuple[Any, ...]:
    masks = torch.randn(batch, side**2, 2 * height, 2 * width).softmax(1).requires_grad_()
    return torch.randn(batch, channels, height, width, requires_grad=True), masks, side, 1, 2


_PEERS = {"mmcv": partial(_peers.mmcv, "carafe")}

WORKLOADS = {
    "carafe": Workload(carafe, partial(_arguments, 100, 168), _PEERS),
    "carafe_small": Workload(carafe, partial(_arguments, 25, 42), _PEERS, True),
}
WORKLOADS |= neighbours(
    WORKLOADS,
    "carafe",
    three_channels=partial(_arguments, 100, 168, 3),
    odd=partial(_arguments, 101, 167),
    side_3=partial(_arguments, 100, 168, side=3),
    small_maps=partial(_arguments, 14, 14, batch=170),
)
