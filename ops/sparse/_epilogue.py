"""The batch norm, residual and activation that a convolution's kernel can apply as it stores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from cvops.ops.sparse._moving import check_layer, convolved, multiply_adds
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_finite, check_tensor
from cvops.registry.tensors import autocast_dtype
from cvops.registry.torch_internals import (
    inline_only_feature,
    may_have_forward_hooks,
    may_have_global_hooks,
)

_NORM_TENSORS = "mean", "variance", "norm_weight", "norm_bias"


def _check(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
    outputs_first: bool,
    mean: Tensor | None,
    variance: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    negative_slope: float,
) -> None:
    rows, outputs = check_layer(
        features, weight, bias, table, order, False, None, indices, expected_indices, outputs_first
    )
    dtypes = FLOAT_DTYPES[3:] if features.dtype is torch.float64 else FLOAT_DTYPES[:3]
    for name, tensor in zip(_NORM_TENSORS, (mean, variance, norm_weight, norm_bias)):
        if tensor is not None:
            check_tensor(name, tensor, dtypes, "O", outputs)
            if mean is None or variance is None:
                raise ValueError(f"{name} is given; expected both mean and variance with it")
    if residual is not None:
        check_tensor("residual", residual, (features.dtype,), "M, O", rows, outputs)
    check_finite("negative_slope", negative_slope)


# This is sparse_conv_on_sites, then a batch norm with the given statistics, the addition of
# `residual`, and a leaky ReLU. A slope of 0 makes that a ReLU, and one of 1 leaves it out. Nothing
# is rounded in between. It is for evaluation, and has no gradients.
sparse_conv_fused = Operator(
    "sparse_conv_fused",
    "Tensor features, Tensor weight, Tensor? bias, Tensor table, Tensor? order, Tensor? indices, "
    "Tensor? expected_indices, bool outputs_first, Tensor? mean, Tensor? variance, "
    "Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor? residual, float negative_slope",
    differentiable=(),
    check=_check,
    output=convolved,
    autocast=("features",),
    multiply_adds=multiply_adds,
)


def may_fuse() -> bool:
    """Whether nothing needs the values between the steps: no derivative, graph or global hook."""
    return not (
        is_compiling()
        or torch.is_grad_enabled()
        or inline_only_feature()
        or may_have_global_hooks()
    )


def may_bypass(module: nn.Module) -> bool:
    """Whether calling the module would do no more than its class's `forward`."""
    return not may_have_forward_hooks(module) and "forward" not in vars(module)


def is_fixed_norm(norm: Any) -> bool:
    """Whether it is torch's batch norm, using its running statistics."""
    return (
        isinstance(norm, (nn.BatchNorm1d, nn.SyncBatchNorm))
        and not norm.training
        and type(norm).forward in (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)
        and norm.running_var is not None
        and may_bypass(norm)
    )


def negative_slope_of(activation: Any) -> float | None:
    """Returns the slope of a ReLU or leaky ReLU, and None for any other activation."""
    if activation is torch.relu or activation is nn.functional.relu:
        return 0.0
    if type(activation) in (nn.ReLU, nn.LeakyReLU) and may_bypass(activation):
        return float(vars(activation).get("negative_slope", 0))
    return None


class Epilogue(NamedTuple):
    """Steps that a kernel can take over, for a call that `may_fuse`.

    The norm passes `is_fixed_norm`, and the activation has a `negative_slope_of`.
    """

    norm: Any = None
    residual: Tensor | None = None
    activation: Callable[[Tensor], Tensor] | None = None

    def __call__(self, features: Tensor) -> Tensor:
        """Takes the steps one by one, for a layer whose kernel cannot."""
        features = features if self.norm is None else self.norm(features)
        features = features if self.residual is None else features + self.residual
        return features if self.activation is None else self.activation(features)

    def fits(self, features: Tensor, rows: int, outputs: int) -> bool:
        """Whether adding the residual would neither broadcast nor promote a layer's result."""
        if self.residual is None:
            return True
        dtype = (features.itemsize < 8 and autocast_dtype(features)) or features.dtype
        return self.residual.dtype is dtype and self.residual.shape == (rows, outputs)

    def arguments(self) -> tuple[Any, ...]:
        """Returns those of sparse_conv_fused from `mean` on."""
        norm, slope = self.norm, negative_slope_of(self.activation)
        steps = self.residual, 1.0 if slope is None else slope
        if norm is None:
            return None, None, None, None, 0.0, *steps
        return norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps, *steps
