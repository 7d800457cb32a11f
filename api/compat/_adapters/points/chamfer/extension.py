"""`chamfer`."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import pad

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


def _from_triples(grad: Tensor, cloud: Tensor) -> Tensor:
    """Undoes `as_triples` for a gradient. What the forward pass did not read gets zeros."""
    return pad(grad.flatten(), (0, cloud.numel() - grad.numel())).view(cloud.shape)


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
    a, b = as_triples(first), as_triples(second)
    there = gradients("paired_distances", first_grad, a, b, nearest_to_first)
    back = gradients("paired_distances", second_grad, b, a, nearest_to_second)
    return [_from_triples(there[0] + back[1], first), _from_triples(there[1] + back[0], second)]
