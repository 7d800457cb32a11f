"""Registers the plans of CARAFE and correlation."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.backends.common.core.native import planned, register

_carafe_gradients = planned("carafe_gradients")


def _carafe_backward(grad: Tensor, features: Tensor, *rest: Any) -> list[Tensor | None]:
    spread, grad_masks = _carafe_gradients(grad, features, *rest)
    if spread is None or spread.shape == features.shape:
        return [spread, grad_masks]
    # The CPU gives a value for each of a pixel's copies along x.
    copies = spread.shape[3] // features.shape[3]
    terms = [spread[..., i::copies] for i in range(copies)]
    return [sum(terms[1:], terms[0]), grad_masks]


def _refuse(_: Tensor, fine: Tensor, *__: Any) -> str | None:
    return (
        "it takes maps of fewer than 2^30 pixels"
        if fine.shape[2] * fine.shape[3] >= 2**30
        else None
    )


register("carafe", planned("carafe"), _carafe_backward, _refuse)
register("correlation", planned("correlation"), planned("correlation_gradients"), _refuse)
