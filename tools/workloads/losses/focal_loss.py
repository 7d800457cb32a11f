"""The focal losses, on RetinaNet's anchors for two images and on the pixels of a street scene."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops import sigmoid_focal_loss, softmax_focal_loss
from cvops.tools.workloads import Function, Peers, Workload
from cvops.tools.workloads.core import _peers

_GAMMA, _ALPHA = 2.0, 0.25


def _arguments(rows: int, classes: int) -> tuple[Any, ...]:
    return (torch.randn(rows, classes) * 2).requires_grad_(), torch.randint(classes, (rows,))


def _sigmoid(input: Tensor, target: Tensor) -> Tensor:
    positive = target[:, None] == torch.arange(input.shape[1], device=input.device)
    log_p = F.logsigmoid(torch.where(positive, input, -input))
    losses = -torch.where(positive, _ALPHA, 1 - _ALPHA) * (1 - log_p.exp()) ** _GAMMA * log_p
    return losses.sum() / len(input)


def _softmax(input: Tensor, target: Tensor) -> Tensor:
    log_p = input.log_softmax(1).gather(1, target[:, None])
    return (-_ALPHA * (1 - log_p.exp()) ** _GAMMA * log_p).mean()


def _large_and_small(
    name: str, function: Function, formula: Function, rows: int, classes: int
) -> dict[str, Workload]:
    peers: Peers = {
        **_peers.plain_pytorch(formula),
        "mmcv": partial(_peers.mmcv, function.__name__),
    }
    return {
        name: Workload(function, partial(_arguments, rows, classes), peers),
        f"{name}_small": Workload(function, partial(_arguments, rows // 16, classes), peers, True),
    }


WORKLOADS = {
    **_large_and_small("focal_sigmoid", sigmoid_focal_loss, _sigmoid, 401_400, 80),
    **_large_and_small("focal_softmax", softmax_focal_loss, _softmax, 1_048_576, 19),
}
