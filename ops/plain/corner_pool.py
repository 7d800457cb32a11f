"""Corner pooling (Law and Deng, "CornerNet", 2018)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import describe
from cvops.registry.checks import AssertedValueError

__all__ = ["CornerPool"]

_AXES = {"top": 2, "bottom": 2, "left": 3, "right": 3}


class CornerPool(nn.Module):
    """A running maximum over (N, C, H, W), toward the "top", "bottom", "left" or "right"."""

    def __init__(self, mode: str) -> None:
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
