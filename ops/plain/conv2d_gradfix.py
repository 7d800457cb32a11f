"""torch's convolutions, with a switch that drops weight gradients during a gradient penalty."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["conv2d", "conv_transpose2d", "no_weight_gradients"]

weight_gradients_disabled = False


@contextmanager
def no_weight_gradients(disable: bool = True) -> Iterator[None]:
    """Within it, backward passes give no gradient to `conv2d` and `conv_transpose2d` weights.

    Args:
        disable: if false, the context changes nothing.
    """
    global weight_gradients_disabled
    before, weight_gradients_disabled = (
        weight_gradients_disabled,
        weight_gradients_disabled or disable,
    )
    try:
        yield
    finally:
        weight_gradients_disabled = before


class _Gate(torch.autograd.Function):
    """The identity, whose backward pass returns None inside `no_weight_gradients`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor | None:
        return None if weight_gradients_disabled else grad


def conv2d(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.nn.functional.conv2d`, which heeds `no_weight_gradients`.

    Example:
        >>> conv2d(torch.ones(1, 1, 1, 2), torch.ones(1, 1, 1, 2))
        tensor([[[[2.]]]])
    """
    return F.conv2d(input, _Gate.apply(weight), *args, **kwargs)


def conv_transpose2d(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, which heeds `no_weight_gradients`.

    Example:
        >>> conv_transpose2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 2))
        tensor([[[[1., 1.]]]])
    """
    return F.conv_transpose2d(input, _Gate.apply(weight), *args, **kwargs)
