"""Point-wise spatial attention's mask (Zhao et al., "PSANet", 2018)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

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


def psa_mask(
    input: Tensor, psa_type: int | Literal["collect", "distribute"], mask_size: Size | None
) -> Tensor:
    """Expands a window of weights around each pixel into a matrix between all pairs of pixels.

    Args:
        input: (N, mh * mw, H, W). At pixel (y, x), channel `a * mw + b` refers to the position
            `(y + a - (mh - 1) // 2, x + b - (mw - 1) // 2)`.
        psa_type: with 0 or "collect", the result's pixel is the window's centre, and its channel is
            the position that the window refers to. With 1 or "distribute", the two are swapped.
        mask_size: the window's size, as an int or (mh, mw). None is an error.

    Returns:
        (N, H * W, H, W), contiguous and in the input's dtype. Pairs that no window covers are zero.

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
    """mmcv's class form of `psa_mask`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: (N, mh * mw, H, W).
        - Output: (N, H * W, H, W).

    State dict:
        None.

    Example:
        >>> import torch
        >>> windows = torch.arange(1.0, 7).view(1, 3, 1, 2)
        >>> PSAMaskFunction.apply(windows, 0, (1, 3)).view(2, 2).tolist()
        [[3.0, 2.0], [5.0, 4.0]]
    """

    apply = staticmethod(psa_mask)


class PSAMask(nn.Module):
    """Expands PSANet's window of weights around each pixel into a full attention map.

    `psa_mask` gives the order of the channels.

    Args:
        psa_type: with 0 or "collect", the result's pixel is the window's centre, and its channel is
            the position that the window refers to. With 1 or "distribute", the two are swapped.
        mask_size: the window's size, as an int or (mh, mw). If it is None, the attribute
            `mask_size` must be set before the first call.

    Shape:
        - Input: (N, mh * mw, H, W).
        - Output: (N, H * W, H, W).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> windows = torch.arange(1.0, 7).view(1, 3, 1, 2)  # 1 x 3 weights at each of 2 pixels
        >>> PSAMask("collect", (1, 3))(windows).view(2, 2).tolist()
        [[3.0, 2.0], [5.0, 4.0]]
    """

    def __init__(
        self, psa_type: int | Literal["collect", "distribute"], mask_size: Size | None = None
    ) -> None:
        super().__init__()
        self.psa_type, self.psa_type_enum = psa_type, _type_number("PSAMask", psa_type)
        self.mask_size = mask_size

    def forward(self, input: Tensor) -> Tensor:
        return psa_mask(input, self.psa_type_enum, self.mask_size)

    def extra_repr(self) -> str:
        return describe(self, "psa_type", "mask_size")
