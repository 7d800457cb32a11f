"""The fused bias, activation, gain and clamp that ends each layer of StyleGAN2-ADA."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from torch import Tensor

from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_finite, check_tensor
from cvops.registry.tensors import Outline, memory_format_of

__all__ = ["bias_act"]

_DEFAULT_GAINS = {
    "linear": 1.0,
    "relu": math.sqrt(2),
    "lrelu": math.sqrt(2),
    "tanh": 1.0,
    "sigmoid": 1.0,
    "elu": 1.0,
    "selu": 1.0,
    "softplus": 1.0,
    "swish": math.sqrt(2),
}


def _check(
    input: Tensor,
    bias: Tensor | None,
    dim: int,
    act: str,
    alpha: float,
    gain: float,
    clamp: float | None,
) -> None:
    rank = input.dim()
    check_tensor("input", input, FLOAT_DTYPES, "", *(None,) * rank)
    if bias is not None:
        if not -rank <= dim < rank:
            raise ValueError(f"dim is {dim}; expected an axis of input, which has {rank}")
        check_tensor("bias", bias, FLOAT_DTYPES, "C", input.shape[dim])
    if act not in _DEFAULT_GAINS:
        raise ValueError(f"act is {act!r}; expected one of {', '.join(_DEFAULT_GAINS)}")
    check_finite("alpha", alpha)
    check_finite("gain", gain)
    if clamp is not None and not clamp >= 0:
        raise ValueError(f"clamp is {clamp}; expected None or at least 0")


def _output(*, input: Tensor) -> Tensor:
    return torch.empty_like(input, memory_format=memory_format_of(input))


def _saved(
    needs: list[bool],
    result: Tensor,
    input: Tensor,
    bias: Tensor | None,
    dim: int,
    act: str,
    alpha: float,
    gain: float,
    clamp: float | None,
) -> tuple[Any, ...]:
    """Saves the result in place of the input where it can, as the next layer saves that anyway."""
    options = dim, act, alpha, gain, clamp
    if clamp is None and act == "linear":
        return Outline(input), bias if bias is None else Outline(bias), *options
    # These derivatives depend only on the sign of input + bias, which the result shares.
    if clamp is None and gain > 0 and (act == "relu" or (act == "lrelu" and alpha >= 0)):
        return result, bias if bias is None else torch.zeros_like(bias), *options
    return input, bias, *options


_operator = Operator(
    "bias_act",
    "Tensor input, Tensor? bias, int dim, str act, float alpha, float gain, float? clamp",
    differentiable=("input", "bias"),
    feature_maps=("input",),
    check=_check,
    output=_output,
    saves=_saved,
)


def bias_act(
    input: Tensor,
    bias: Tensor | None = None,
    dim: int = 1,
    act: Literal[
        "linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"
    ] = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    use_custom_op: bool = True,
) -> Tensor:
    """Computes `clip(gain * act(input + bias), -clamp, clamp)` in one pass.

    Args:
        input: a tensor of any shape.
        bias: a 1-D tensor of any float dtype, as long as axis `dim` of the input, or None.
        dim: the axis along which the bias runs. It may be negative.
        act: "linear", "relu", "lrelu" (leaky ReLU), "tanh", "sigmoid", "elu", "selu", "softplus" or
            "swish".
        alpha: the negative slope of "lrelu", by default 0.2.
        gain: multiplies the activation. The default is the square root of 2 for "relu", "lrelu" and
            "swish", and otherwise 1.
        clamp: the largest magnitude of the result, or None for no limit. The gradient is zero where
            the limit is reached.
        use_custom_op: ignored. `cvops.use_backend` chooses a backend.

    Returns:
        A tensor of the input's shape and dtype, which is channels-last if the input is. The
        backward pass of "relu" and "lrelu" reads it, so it must not be changed in place before
        then.

    Example:
        >>> import torch
        >>> input, bias = torch.tensor([[-3.0, 1, 9]]), torch.tensor([1.0, 1, 1])
        >>> bias_act(input, bias, act="lrelu", alpha=0.5, gain=2, clamp=10)
        tensor([[-2.,  4., 10.]])
    """
    alpha = 0.2 if alpha is None else float(alpha)
    gain = _DEFAULT_GAINS.get(act, 1.0) if gain is None else float(gain)
    return _operator(input, bias, dim, act, alpha, gain, None if clamp is None else float(clamp))
