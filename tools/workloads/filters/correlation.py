"""The cost volumes of PWC-Net and FlowNetC."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from cvops.ops.filters.correlation import operator
from cvops.tools.workloads import Workload, neighbours


def _maps(shape: tuple[int, ...], displacement: int, step: int) -> tuple[Any, ...]:
    return *(torch.randn(shape).requires_grad_() for _ in range(2)), displacement, (step, step)


WORKLOADS = {
    "correlation_pwc": Workload(operator, partial(_maps, (8, 32, 96, 112), 4, 1), {}, True),
    "correlation_flownetc": Workload(operator, partial(_maps, (8, 256, 48, 64), 10, 2), {}),
}
WORKLOADS |= neighbours(
    WORKLOADS,
    "correlation_pwc",
    three_channels=partial(_maps, (8, 3, 96, 112), 4, 1),
    one_large_image=partial(_maps, (1, 32, 271, 317), 4, 1),
    reach_3=partial(_maps, (8, 32, 96, 112), 3, 1),
)
