"""Point-wise spatial attention's mask (Zhao et al., "PSANet", 2018)."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.registry import Operator
from cvops.registry.checks import (
    FLOAT_DTYPES,
    AssertedValueError,
    asserted,
    check_axes,
    check_tensor,
)

__all__ = ["PSAMask", "PSAMaskFunction", "psa_mask"]

_TYPES = ("collect", "distribute")
_MAX_SIDE = 2**28


@asserted
def _check(input: Tensor, psa_type: int, mask_size: Sequence[int]) -> None:
    if psa_type not in (0, 1):
        raise ValueError(f"psa_type is {psa_type}; expected 0, 1, 'collect' or 'distribute'")
    check_axes("mask_size", mask_size, 2, 1, _MAX_SIDE)
    window = mask_size[0] * mask_size[1]
    check_tensor("input", input, FLOAT_DTYPES, "N, mh*mw, H, W", None, window, None, None)


def _output(*, input: Tensor) -> Tensor:
    images, _window, height, width = input.shape
    return input.new_empty(images, height * width, height, width)


_operator = Operator(
    "psa_mask",
    "Tensor input, int psa_type, SymInt[2] mask_size",
    differentiable=("input",),
    check=_check,
    output=_output,
    saves=(),
)


def _type_number(owner: str, psa_type: int | str) -> int:
    if not isinstance(psa_type, str):
        return psa_type
    if psa_type not in _TYPES:
        raise AssertedValueError(
            f"{owner}: psa_type is {psa_type!r}; expected 0, 1, 'collect' or 'distribute'"
        )
    return _TYPES.index(psa_type)


def psa_mask(input: Tensor, psa_type: int | str, mask_size: Size | None) -> Tensor:
    """Turns a window around each position into a matrix between all positions.

    Args:
        input: (N, mh * mw, H, W). At (y, x), channel a * mw + b refers to the position
            (y + a - (mh - 1) // 2, x + b - (mw - 1) // 2).
        psa_type: 0 or "collect" for the position referred to as the result's channel; 1 or
            "distribute" for the transpose.
        mask_size: an int or (mh, mw).

    Returns:
        (N, H * W, H, W), contiguous, in input's dtype; zero where no window reaches.

    Example:
        >>> import torch
        >>> psa_mask(torch.arange(1.0, 7).view(1, 3, 1, 2), "distribute", (1, 3)).view(2, 2)
        tensor([[3., 5.],
                [2., 4.]])
    """
    if mask_size is None:
        raise ValueError("psa_mask: mask_size is None; expected an int or (mh, mw)")
    return _operator(input, _type_number("psa_mask", psa_type), per_axis(mask_size))


class PSAMaskFunction:
    """`psa_mask` as mmcv spells it: `PSAMaskFunction.apply(...)`."""

    apply = staticmethod(psa_mask)


class PSAMask(nn.Module):
    """`psa_mask` as a layer. `mask_size` must be set before it is called."""

    def __init__(self, psa_type: int | str, mask_size: Size | None = None) -> None:
        super().__init__()
        self.psa_type, self.psa_type_enum = psa_type, _type_number("PSAMask", psa_type)
        self.mask_size = mask_size

    def forward(self, input: Tensor) -> Tensor:
        return psa_mask(input, self.psa_type_enum, self.mask_size)

    def extra_repr(self) -> str:
        return describe(self, "psa_type", "mask_size")
