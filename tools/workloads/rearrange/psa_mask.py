"""PSANet on two 49 x 49 maps, with windows that cover them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from cvops import psa_mask
from cvops.tools.workloads import Function, Workload
from cvops.tools.workloads.core import _peers


def _arguments(psa_type: int) -> tuple[Any, ...]:
    return torch.randn(2, 97 * 97, 49, 49, requires_grad=True), psa_type, (97, 97)


def _mmcv() -> Function:
    from mmcv.ops.psa_mask import psa_mask

    return psa_mask


_PEERS = {"clone": lambda: _peers.clone, "mmcv": _mmcv}

WORKLOADS = {
    "psa_collect": Workload(psa_mask, partial(_arguments, 0), _PEERS, quick=True),
    "psa_distribute": Workload(psa_mask, partial(_arguments, 1), _PEERS),
}
