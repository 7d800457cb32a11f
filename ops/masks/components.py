"""The connected components of binary masks."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.registry import Operator
from cvops.registry.checks import INTEGER_DTYPES


def _check(masks: Tensor, connectivity: int) -> None:
    if masks.dtype is not torch.bool and masks.dtype not in INTEGER_DTYPES:
        raise ValueError(f"masks has dtype {masks.dtype}; expected torch.bool or integers")
    if masks.dim() < 2:
        raise ValueError(f"masks has shape {tuple(masks.shape)}; expected (..., H, W)")
    pixels = masks.shape[-2] * masks.shape[-1]
    if isinstance(pixels, int) and pixels >= 2**31:
        raise ValueError(f"masks has {pixels} pixels in a mask; expected fewer than 2^31")
    if connectivity not in (4, 8):
        raise ValueError(f"connectivity is {connectivity}; expected 4 or 8")


def _output(*, masks: Tensor) -> tuple[Tensor, Tensor]:
    labels = masks.new_empty(masks.shape, dtype=torch.int32)
    return labels, torch.empty_like(labels)


_operator = Operator(
    "connected_components",
    "Tensor masks, int connectivity",
    differentiable=(),
    check=_check,
    output=_output,
    returns="(Tensor labels, Tensor areas)",
)


def connected_components(masks: Tensor, connectivity: int = 8) -> tuple[Tensor, Tensor]:
    """Labels the connected regions of each mask, and measures them.

    A mask's components are numbered from 1, in the order of their first pixels row by row. That is
    how `scipy.ndimage.label` numbers them, and it is the same on every backend.

    Args:
        masks: (..., H, W) booleans or integers. Every pixel that is not 0 is foreground. One mask
            must have fewer than 2³¹ pixels.
        connectivity: 8 joins pixels that share a side or a corner, and 4 only those with a side.

    Returns:
        Each pixel's label, and the number of pixels in its component. Both are int32, have the
        shape of `masks`, and are 0 on the background.

    Example:
        >>> labels, areas = connected_components(torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0]]))
        >>> labels.tolist(), areas.tolist()
        ([[1, 0, 0, 2], [0, 1, 0, 0]], [[2, 0, 0, 1], [0, 2, 0, 0]])
    """
    return _operator(masks, connectivity)
