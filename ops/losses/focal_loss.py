"""Focal losses (Lin et al., "Focal Loss for Dense Object Detection", 2017)."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cvops.ops.core._arguments import describe
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, asserted, check_finite, check_tensor

__all__ = [
    "SigmoidFocalLoss",
    "SigmoidFocalLossFunction",
    "SoftmaxFocalLoss",
    "SoftmaxFocalLossFunction",
    "sigmoid_focal_loss",
    "softmax_focal_loss",
]


@asserted
def _check(
    input: Tensor, target: Tensor, gamma: float, alpha: float, weight: Tensor | None, reduction: str
) -> None:
    rows, classes = check_tensor("input", input, FLOAT_DTYPES, "N, C", None, None)
    check_tensor("target", target, (torch.int64,), "N", rows)
    check_finite("gamma", gamma)
    check_finite("alpha", alpha)
    if weight is not None:
        check_tensor("weight", weight, FLOAT_DTYPES, "C", classes)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}; expected 'none', 'mean' or 'sum'")


def _declare(name: str, axes: int, has_background: bool) -> Operator:
    def check_labels(
        input: Tensor,
        target: Tensor,
        gamma: float,
        alpha: float,
        weight: Tensor | None,
        reduction: str,
    ) -> None:
        classes = input.shape[1]
        if len(target) and int(target.max()) >= classes + has_background:
            row, limit = int(target.argmax()), "at most" if has_background else "less than"
            raise ValueError(f"target[{row}] is {int(target[row])}; expected {limit} C={classes}")

    def output(*, input: Tensor, reduction: str) -> Tensor:
        return input.new_empty(input.shape[:axes] if reduction == "none" else ())

    return Operator(
        name,
        "Tensor input, Tensor target, float gamma, float alpha, Tensor? weight, str reduction",
        differentiable=("input",),
        check=_check,
        check_values=check_labels,
        output=output,
    )


_sigmoid = _declare("sigmoid_focal_loss", axes=2, has_background=True)
_softmax = _declare("softmax_focal_loss", axes=1, has_background=False)


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Binary cross entropy for each class, damped where the prediction is already right.

    With p the sigmoid of a logit, the labelled class costs -alpha (1 - p)^gamma ln p, and each
    other class -(1 - alpha) p^gamma ln(1 - p).

    Args:
        input: (N, C) logits.
        target: (N,) int64 classes. C, or any negative label, is background; it is not ignored.
        gamma: the exponent of the damping.
        alpha: the share of positives.
        weight: (C,). That of a row's label scales the whole row; background has 1. It gets no
            gradient.
        reduction: "none", "sum", or "mean", which divides the sum by N and is 0 if N is.

    Returns:
        (N, C) or a scalar, in input's dtype.

    Example:
        >>> sigmoid_focal_loss(torch.tensor([[20.0]]), torch.tensor([1]), reduction="sum")
        tensor(15.)
    """
    return _sigmoid(input, target, float(gamma), float(alpha), weight, reduction)


def softmax_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Cross entropy, damped where the prediction is already right.

    With p the softmax at a row's label, the row costs -alpha (1 - p)^gamma ln p.

    Args:
        input: (N, C) logits.
        target: (N,) int64 classes. A negative one is ignored, though its row counts in N.
        gamma: the exponent of the damping.
        alpha: multiplies every row alike.
        weight: (C,). That of a row's label scales the row. It gets no gradient.
        reduction: "none", "sum", or "mean", which divides the sum by N and is 0 if N is.

    Returns:
        (N,) or a scalar, in input's dtype.

    Example:
        >>> softmax_focal_loss(torch.zeros(2, 2), torch.tensor([1, -1]), 1, 2, reduction="none")
        tensor([0.6931, 0.0000])
    """
    return _softmax(input, target, float(gamma), float(alpha), weight, reduction)


class SigmoidFocalLossFunction:
    """`sigmoid_focal_loss` as mmcv spells it: `SigmoidFocalLossFunction.apply(...)`."""

    apply = staticmethod(sigmoid_focal_loss)


class SoftmaxFocalLossFunction:
    """`softmax_focal_loss` as mmcv spells it: `SoftmaxFocalLossFunction.apply(...)`."""

    apply = staticmethod(softmax_focal_loss)


class _FocalLoss(nn.Module):
    weight: Tensor | None

    def __init__(
        self, gamma: float, alpha: float, weight: Tensor | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.gamma, self.alpha, self.reduction = gamma, alpha, reduction
        self.register_buffer("weight", weight)

    def _compute(self, loss: Callable[..., Tensor], input: Tensor, target: Tensor) -> Tensor:
        return loss(input, target, self.gamma, self.alpha, self.weight, self.reduction)

    def extra_repr(self) -> str:
        return describe(self, "gamma", "alpha", "reduction")


class SigmoidFocalLoss(_FocalLoss):
    """`sigmoid_focal_loss` as a layer. `weight` is a buffer."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._compute(sigmoid_focal_loss, input, target)


class SoftmaxFocalLoss(_FocalLoss):
    """`softmax_focal_loss` as a layer. `weight` is a buffer."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._compute(softmax_focal_loss, input, target)
