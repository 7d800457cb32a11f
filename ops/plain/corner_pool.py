"""Corner pooling (Law and Deng, "CornerNet", 2018)."""

from __future__ import annotations

from typing import Literal

from torch import Tensor, nn

from cvops.ops.core._arguments import describe
from cvops.registry.checks import AssertedValueError

__all__ = ["CornerPool"]

_AXES = {"top": 2, "bottom": 2, "left": 3, "right": 3}


class CornerPool(nn.Module):
    """CornerNet's corner pooling, a running maximum along the rows or the columns of a map.

    Args:
        mode: the direction in which values spread: "top", "bottom", "left" or "right". With "left",
            each pixel becomes the maximum of itself and all pixels to its right.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, C, H, W).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> CornerPool("left")(torch.tensor([[[[1.0, 3, 0, 2]]]]))
        tensor([[[[3., 3., 2., 2.]]]])
    """

    def __init__(self, mode: Literal["top", "bottom", "left", "right"]) -> None:
        super().__init__()
        if mode not in _AXES:
            raise AssertedValueError(f"mode is {mode!r}; expected one of {list(_AXES)}")
        self.mode = mode

    def forward(self, x: Tensor) -> Tensor:
        axis = _AXES[self.mode]
        if self.mode in ("top", "left"):
            return x.flip(axis).cummax(axis)[0].flip(axis)
        return x.cummax(axis)[0]

    def extra_repr(self) -> str:
        return describe(self, "mode")
