"""Middle layers of StyleGAN3-T and -R at 1024 x 1024."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

import cvops
from cvops.tools.workloads import Workload, neighbours


def _layer(
    channels: int, up: int, padding: tuple[int, int], is_radial: bool = False, side: int = 278
) -> tuple[Any, ...]:
    first, second = (torch.hann_window(n + 2, False)[1:-1] * 2 / n for n in (6 * up, 12))
    input, bias = (
        torch.randn(4, channels, side, side).requires_grad_(),
        torch.randn(channels).requires_grad_(),
    )
    return (
        input,
        first,
        second.outer(second) if is_radial else second,
        bias,
        up,
        2,
        padding * 2,
        2**0.5,
        0.2,
        256.0,
    )


WORKLOADS = {
    "filtered_lrelu_small": Workload(
        cvops.filtered_lrelu, partial(_layer, 16, 2, (9, 8)), {}, True
    ),
    "filtered_lrelu_same": Workload(cvops.filtered_lrelu, partial(_layer, 203, 2, (9, 8)), {}),
    "filtered_lrelu_up": Workload(cvops.filtered_lrelu, partial(_layer, 128, 4, (-6, -9)), {}),
    "filtered_lrelu_radial": Workload(
        cvops.filtered_lrelu, partial(_layer, 406, 2, (11, 10), True), {}
    ),
}
WORKLOADS |= neighbours(
    WORKLOADS,
    "filtered_lrelu_same",
    one_channel=partial(_layer, 1, 2, (9, 8), side=3961),
    small_maps=partial(_layer, 10_000, 2, (9, 8), side=38),
)
