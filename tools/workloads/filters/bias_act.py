"""A StyleGAN2 layer's activation, on 8 x 128 maps of 256 x 256."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops import bias_act
from cvops.tools.workloads import Peers, Workload
from cvops.tools.workloads.core import _peers


def _arguments(side: int, act: str, layout: torch.memory_format) -> tuple[Any, ...]:
    input = torch.randn(8, 128, side, side).contiguous(memory_format=layout)
    return input.requires_grad_(), torch.randn(128, requires_grad=True), 1, act


def _formula(input: Tensor, bias: Tensor, dim: int, act: str) -> Tensor:
    u = input + bias.view(-1, 1, 1)
    return (F.leaky_relu(u, 0.2) if act == "lrelu" else F.silu(u)) * 2**0.5


def _workload(
    side: int, act: str, layout: torch.memory_format = torch.contiguous_format, **fields: Any
) -> Workload:
    peers: Peers = {**_peers.plain_pytorch(_formula), "mmcv": partial(_peers.mmcv, "bias_act")}
    arguments = partial(_arguments, side, act, layout)
    return Workload(bias_act, arguments, peers, **fields)


WORKLOADS = {
    "leaky_relu": _workload(256, "lrelu"),
    "leaky_relu_channels_last": _workload(256, "lrelu", torch.channels_last, near="leaky_relu"),
    "leaky_relu_odd": _workload(255, "lrelu", near="leaky_relu"),
    "leaky_relu_small": _workload(64, "lrelu", quick=True),
    "swish": _workload(256, "swish"),
}
