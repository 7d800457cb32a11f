"""The temporal shift of eight clips of eight frames, each frame of shape (256, 56, 56)."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from cvops import tin_shift
from cvops.tools.workloads import Peers, Workload
from cvops.tools.workloads.core import _peers


def _arguments() -> tuple[Any, ...]:
    shift = torch.randint(-2, 3, (8, 4), dtype=torch.int32)
    return torch.randn(8, 8, 256, 3136, requires_grad=True), shift


_PEERS: Peers = {"clone": lambda: _peers.clone, "mmcv": partial(_peers.mmcv, "tin_shift")}

WORKLOADS = {"tin_shift": Workload(tin_shift, _arguments, _PEERS, quick=True)}
