"""Focal losses (Lin et al., "Focal Loss for Dense Object Detection", 2017)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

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
    reduction: Literal["none", "mean", "sum"] = "mean",
) -> Tensor:
    """Computes the focal loss with an independent sigmoid for each class.

    This is binary cross entropy, scaled down where the prediction is already right. With p the
    sigmoid of a logit, the labelled class costs -alpha (1 - p)^gamma ln p, and each other class
    costs -(1 - alpha) p^gamma ln(1 - p).

    Args:
        input: (N, C) logits.
        target: (N,) int64 labels. C or a negative label means background, for which every class is
            a negative. Such a row is not ignored.
        gamma: the focusing exponent. A larger one gives easy examples less weight.
        alpha: the weight of the labelled class. The other classes get 1 - alpha.
        weight: (C,) class weights, or None. The weight of a row's label scales the whole row, and
            background rows have weight 1. It gets no gradient.
        reduction: "none", "sum" or "mean". The mean is the sum divided by N, or 0 if N is 0.

    Returns:
        (N, C) with `reduction="none"`, and otherwise a scalar, in the input's dtype.

    Example:
        >>> import torch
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
    reduction: Literal["none", "mean", "sum"] = "mean",
) -> Tensor:
    """Computes the focal loss with a softmax over the classes.

    This is cross entropy, scaled down where the prediction is already right. With p the softmax at
    a row's label, the row costs -alpha (1 - p)^gamma ln p.

    Args:
        input: (N, C) logits.
        target: (N,) int64 labels. A row with a negative label costs 0, but still counts in the
            mean's N.
        gamma: the focusing exponent. A larger one gives easy examples less weight.
        alpha: multiplies every row alike.
        weight: (C,) class weights, or None. The weight of a row's label scales that row. It gets no
            gradient.
        reduction: "none", "sum" or "mean". The mean is the sum divided by N, or 0 if N is 0.

    Returns:
        (N,) with `reduction="none"`, and otherwise a scalar, in the input's dtype.

    Example:
        >>> import torch
        >>> softmax_focal_loss(torch.zeros(2, 2), torch.tensor([1, -1]), 1, 2, reduction="none")
        tensor([0.6931, 0.0000])
    """
    return _softmax(input, target, float(gamma), float(alpha), weight, reduction)


class SigmoidFocalLossFunction:
    """mmcv's class form of `sigmoid_focal_loss`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: logits `input` (N, C), and int64 labels `target` (N,).
        - Output: (N, C) with `reduction="none"`, and otherwise a scalar.

    State dict:
        None.

    Example:
        >>> import torch
        >>> logits, background = torch.tensor([[20.0]]), torch.tensor([1])
        >>> SigmoidFocalLossFunction.apply(logits, background, 2.0, 0.25, None, "sum")
        tensor(15.)
    """

    apply = staticmethod(sigmoid_focal_loss)


class SoftmaxFocalLossFunction:
    """mmcv's class form of `softmax_focal_loss`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: logits `input` (N, C), and int64 labels `target` (N,).
        - Output: (N,) with `reduction="none"`, and otherwise a scalar.

    State dict:
        None.

    Example:
        >>> import torch
        >>> logits, labels = torch.zeros(1, 2), torch.tensor([1])
        >>> SoftmaxFocalLossFunction.apply(logits, labels, 0.0, 1.0, None, "sum")  # ln 2
        tensor(0.6931)
    """

    apply = staticmethod(softmax_focal_loss)


class _FocalLoss(nn.Module):
    weight: Tensor | None

    def __init__(
        self,
        gamma: float,
        alpha: float,
        weight: Tensor | None = None,
        reduction: Literal["none", "mean", "sum"] = "mean",
    ) -> None:
        super().__init__()
        self.gamma, self.alpha, self.reduction = gamma, alpha, reduction
        self.register_buffer("weight", weight)

    def _compute(self, loss: Callable[..., Tensor], input: Tensor, target: Tensor) -> Tensor:
        return loss(input, target, self.gamma, self.alpha, self.weight, self.reduction)

    def extra_repr(self) -> str:
        return describe(self, "gamma", "alpha", "reduction")


class SigmoidFocalLoss(_FocalLoss):
    """The focal loss with an independent sigmoid for each class, as RetinaNet uses it.

    `sigmoid_focal_loss` gives the formula. A label of C, or a negative one, means background.

    Args:
        gamma: the focusing exponent. A larger one gives easy examples less weight.
        alpha: the weight of the labelled class. The other classes get 1 - alpha.
        weight: (C,) class weights, or None. The weight of a row's label scales the whole row, and
            background rows have weight 1. It gets no gradient.
        reduction: "none", "sum" or "mean". The mean is the sum divided by N, or 0 if N is 0.

    Shape:
        - Input: logits `input` (N, C), and int64 labels `target` (N,).
        - Output: (N, C) with `reduction="none"`, and otherwise a scalar.

    State dict:
        The buffer `weight` (C,), if one was given. Otherwise there are no keys.

    Example:
        >>> import torch
        >>> loss = SigmoidFocalLoss(gamma=2.0, alpha=0.25, reduction="none")
        >>> loss(torch.zeros(1, 2), torch.tensor([0]))  # 0.25 and 0.75 times ln(2) / 4
        tensor([[0.0433, 0.1300]])
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._compute(sigmoid_focal_loss, input, target)


class SoftmaxFocalLoss(_FocalLoss):
    """The focal loss with a softmax over the classes.

    `softmax_focal_loss` gives the formula. A row with a negative label costs 0.

    Args:
        gamma: the focusing exponent. A larger one gives easy examples less weight.
        alpha: multiplies every row alike.
        weight: (C,) class weights, or None. The weight of a row's label scales that row. It gets no
            gradient.
        reduction: "none", "sum" or "mean". The mean is the sum divided by N, or 0 if N is 0.

    Shape:
        - Input: logits `input` (N, C), and int64 labels `target` (N,).
        - Output: (N,) with `reduction="none"`, and otherwise a scalar.

    State dict:
        The buffer `weight` (C,), if one was given. Otherwise there are no keys.

    Example:
        >>> import torch
        >>> loss = SoftmaxFocalLoss(gamma=2.0, alpha=1.0, reduction="none")
        >>> loss(torch.zeros(2, 2), torch.tensor([1, -1]))  # ln(2) / 4, and an ignored row
        tensor([0.1733, 0.0000])
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._compute(softmax_focal_loss, input, target)
