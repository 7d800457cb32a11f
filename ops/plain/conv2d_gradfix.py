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
    """Computes `torch.nn.functional.conv2d`, with a weight gradient that can be dropped.

    The weight gets no gradient from a backward pass that runs inside
    `cvops.conv2d_gradfix.no_weight_gradients()`. StyleGAN2 uses that for its gradient penalties.

    Args:
        input: (N, C, H, W).
        weight: (O, C / groups, kh, kw).
        *args: the remaining arguments of torch's function, starting with `bias`.
        **kwargs: the same arguments, by name.

    Returns:
        (N, O, Ho, Wo), as from torch's function.

    Example:
        >>> import torch
        >>> conv2d(torch.ones(1, 1, 1, 2), torch.ones(1, 1, 1, 2))
        tensor([[[[2.]]]])
    """
    return F.conv2d(input, _Gate.apply(weight), *args, **kwargs)


def conv_transpose2d(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Computes `torch.nn.functional.conv_transpose2d`, with a weight gradient that can be dropped.

    The weight gets no gradient from a backward pass that runs inside
    `cvops.conv2d_gradfix.no_weight_gradients()`. StyleGAN2 uses that for its gradient penalties.

    Args:
        input: (N, C, H, W).
        weight: (C, O / groups, kh, kw).
        *args: the remaining arguments of torch's function, starting with `bias`.
        **kwargs: the same arguments, by name.

    Returns:
        (N, O, Ho, Wo), as from torch's function.

    Example:
        >>> import torch
        >>> conv_transpose2d(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 2))
        tensor([[[[1., 1.]]]])
    """
    return F.conv_transpose2d(input, _Gate.apply(weight), *args, **kwargs)
