"""`chamfer`."""

from __future__ import annotations

from torch import Tensor

import cvops
from cvops.compat import Declined
from cvops.compat._adapters._shared.gradients import gradients
from cvops.compat._mmcv_quirks import as_triples

__all__ = ["backward", "forward"]

_OTHER_FORM = "it belongs to another extension of that name, which fills its arguments"


def forward(first: Tensor, second: Tensor, *outputs: Tensor) -> list[Tensor]:
    if outputs:
        raise Declined(_OTHER_FORM)
    return list(cvops.chamfer_distance(as_triples(first.detach()), as_triples(second.detach())))


def backward(
    first: Tensor,
    second: Tensor,
    nearest_to_first: Tensor,
    nearest_to_second: Tensor,
    first_grad: Tensor,
    second_grad: Tensor,
    *more: Tensor,
) -> list[Tensor]:
    if more:
        raise Declined(_OTHER_FORM)
    first, second = as_triples(first), as_triples(second)
    there = gradients("paired_distances", first_grad, first, second, nearest_to_first)
    back = gradients("paired_distances", second_grad, second, first, nearest_to_second)
    return [there[0] + back[1], there[1] + back[0]]
