"""One step up a feature pyramid."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from cvops import carafe
from cvops.tools.workloads import Workload
from cvops.tools.workloads.core import _peers


def _arguments() -> tuple[Any, ...]:
    masks = torch.randn(2, 25, 50, 84).softmax(1).requires_grad_()
    return torch.randn(2, 256, 25, 42, requires_grad=True), masks, 5, 1, 2


WORKLOADS = {"carafe": Workload(carafe, _arguments, {"mmcv": partial(_peers.mmcv, "carafe")}, True)}
