"""The last step up the feature pyramid of two 800 x 1344 images."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from cvops import carafe
from cvops.tools.workloads import Workload
from cvops.tools.workloads.core import _peers


def _arguments(height: int, width: int) -> tuple[Any, ...]:
    masks = torch.randn(2, 25, 2 * height, 2 * width).softmax(1).requires_grad_()
    return torch.randn(2, 256, height, width, requires_grad=True), masks, 5, 1, 2


_PEERS = {"mmcv": partial(_peers.mmcv, "carafe")}

WORKLOADS = {
    "carafe": Workload(carafe, partial(_arguments, 100, 168), _PEERS),
    "carafe_small": Workload(carafe, partial(_arguments, 25, 42), _PEERS, True),
}
