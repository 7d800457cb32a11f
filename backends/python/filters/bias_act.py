from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._layout import like

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _elu(u: Tensor, alpha: float = 1) -> Tensor:
    """Computes ELU. The inner `where` keeps overflow in the unused branch out of the gradient."""
    return torch.where(u < 0, alpha * torch.where(u < 0, u, 0).expm1(), u)


# Each passes NaN through. At zero, the two rectifiers have the slope of their negative side.
ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "linear": lambda u, _: u,
    "relu": lambda u, _: u.relu(),
    "lrelu": F.leaky_relu,
    "tanh": lambda u, _: u.tanh(),
    "sigmoid": lambda u, _: u.sigmoid(),
    "elu": lambda u, _: _elu(u),
    "selu": lambda u, _: _SELU_SCALE * _elu(u, _SELU_ALPHA),
    # At the default threshold of 20, the switch to the identity would be visible in float64.
    "softplus": lambda u, _: F.softplus(u, threshold=40),
    "swish": lambda u, _: u * u.sigmoid(),
}


def biased(input: Tensor, bias: Tensor | None, dim: int) -> Tensor:
    u = input.to(torch.promote_types(input.dtype, torch.float32))
    if bias is None:
        return u
    return u + bias.to(u.dtype).reshape(bias.shape + (1,) * (u.dim() - 1 - dim % u.dim()))


def forward(
    input: Tensor,
    bias: Tensor | None,
    dim: int,
    act: str,
    alpha: float,
    gain: float,
    clamp: float | None,
) -> Tensor:
    result = ACTIVATIONS[act](biased(input, bias, dim), alpha) * gain
    if clamp is not None:
        result = torch.where(
            result.detach().abs() >= clamp, result.detach().clamp(-clamp, clamp), result
        )
    return like(input, result)


backend.register("bias_act", forward)
