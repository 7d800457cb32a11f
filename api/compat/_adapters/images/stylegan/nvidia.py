"""`torch_utils.ops` of NVIDIA's StyleGAN2-ADA and StyleGAN3: the wrappers, and their plugins."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops.compat import Declined
from cvops.compat._adapters._shared.gradients import gradients
from cvops.ops.core._arguments import Size

# The plugin numbers its activations from 1, in this order.
_ACTIVATIONS: tuple[Any, ...] = (
    *("linear", "relu", "lrelu", "tanh", "sigmoid"),
    *("elu", "selu", "softplus", "swish"),
)


def _check_impl(impl: str) -> None:
    if impl != "cuda":
        raise Declined("the caller asks for the reference implementation")


def bias_act(
    module: Any,
    known_functions: Mapping[str, Any],
    /,
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: Any = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Tensor:
    """A program may edit the module's table of activations, so each call reads that."""
    _check_impl(impl)
    spec = module.activation_funcs[act]
    if act not in _ACTIVATIONS or spec["func"] is not known_functions.get(act):
        raise Declined(f"the program has its own activation {act}")
    alpha = spec["def_alpha"] if alpha is None else alpha
    return cvops.bias_act(x, b, dim, act, alpha, spec["def_gain"] if gain is None else gain, clamp)


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: Size = 1,
    down: Size = 1,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    _check_impl(impl)
    return cvops.upfirdn2d(x, f, up, down, padding, flip_filter, gain)


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Size = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: str = "cuda",
) -> Tensor:
    _check_impl(impl)
    return cvops.filtered_lrelu(x, fu, fd, b, up, down, padding, gain, slope, clamp, flip_filter)


def _plugins_bias_act(
    x: Tensor,
    b: Tensor,
    input: Tensor,
    result: Tensor,
    first_grad: Tensor,
    order: int,
    dim: int,
    act: int,
    alpha: float,
    gain: float,
    clamp: float,
) -> Tensor:
    """Above order 0, `x` is a gradient, and the forward pass has saved its `input` or its `result`.

    Empty tensors and a negative `clamp` mean None. Order 2 differentiates order 1, whose `x` was
    `first_grad`, with respect to `input`.
    """
    if not 1 <= act <= len(_ACTIVATIONS):
        raise Declined(f"the activation is number {act}")
    bias, limit = b if b.numel() else None, clamp if clamp >= 0 else None
    options = dim, _ACTIVATIONS[act - 1], alpha, gain
    if order == 0:
        return cvops.bias_act(x, bias, *options, limit)
    if order == 2:
        with torch.enable_grad():
            leaf = input.detach().requires_grad_()
            output = cvops.bias_act(leaf, bias, *options, limit)
            (slopes,) = torch.autograd.grad(output, leaf, first_grad, create_graph=True)
            return torch.autograd.grad(slopes, leaf, x)[0]
    if input.numel():
        return gradients("bias_act", x, input, bias, *options, limit)[0]
    if not result.numel():  # The linear activation saves nothing, so its clamp is not seen.
        return cvops.bias_act(x, None, *options)
    # A ReLU's result lies on the same side of zero as its input, unless the gain is negative.
    grad = gradients("bias_act", x, result if gain > 0 else -result, None, *options, None)[0]
    return grad if limit is None else grad.masked_fill_(result.abs() >= limit, 0)


def _plugins_upfirdn2d(
    x: Tensor,
    f: Tensor,
    upx: int,
    upy: int,
    downx: int,
    downy: int,
    padx0: int,
    padx1: int,
    pady0: int,
    pady1: int,
    flip: bool,
    gain: float,
) -> Tensor:
    padding = padx0, padx1, pady0, pady1
    return cvops.upfirdn2d(x, f, (upx, upy), (downx, downy), padding, flip, float(gain))


BIAS_ACT_PLUGIN = {"bias_act": _plugins_bias_act}
UPFIRDN2D_PLUGIN = {"upfirdn2d": _plugins_upfirdn2d}
