"""Temporal shift (Shao et al., "Temporal Interlacing Network", 2020)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_tensor

__all__ = ["TINShift", "TINShiftFunction", "tin_shift"]


def _check(input: Tensor, shift: Tensor) -> None:
    shape = check_tensor("input", input, FLOAT_DTYPES, "N, T, C, HW", None, None, None, None)
    groups = check_tensor("shift", shift, INTEGER_DTYPES, "N, G", shape[0], None)[1]
    if groups == 0 or shape[2] == 0 or shape[2] % groups:
        raise ValueError(
            f"input has {shape[2]} channels; expected a positive multiple of shift's G={groups}"
        )


_operator = Operator(
    "tin_shift",
    "Tensor input, Tensor shift",
    differentiable=("input",),
    check=_check,
    output=lambda input, shift: input.new_empty(input.shape),
    saves=("shift",),
)


def tin_shift(input: Tensor, shift: Tensor) -> Tensor:
    """Shifts each group of channels along the time axis, and fills the gap with zeros.

    Args:
        input: (N, T, C, HW): N clips of T frames, with each frame's pixels flattened.
        shift: (N, G) integers, one for each group of C / G consecutive channels. A positive shift
            moves frames later.

    Returns:
        (N, T, C, HW) in the input's dtype.

    Example:
        >>> import torch
        >>> tin_shift(torch.tensor([1.0, 2, 3]).view(1, 3, 1, 1), torch.tensor([[1]])).flatten()
        tensor([0., 1., 2.])
    """
    return _operator(input, shift)


class TINShiftFunction:
    """mmcv's class form of `tin_shift`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `input` (N, T, C, HW), and integers `shift` (N, G), where G divides C.
        - Output: (N, T, C, HW).

    State dict:
        None.

    Example:
        >>> import torch
        >>> clip = torch.tensor([1.0, 2, 3]).view(1, 3, 1, 1)
        >>> TINShiftFunction.apply(clip, torch.tensor([[1]])).flatten()
        tensor([0., 1., 2.])
    """

    apply = staticmethod(tin_shift)


class TINShift(nn.Module):
    """Shifts each group of channels along the time axis, and fills the gap with zeros.

    This is `tin_shift` as a layer, and its constructor takes no arguments. A positive shift moves
    frames later.

    Shape:
        - Input: `input` (N, T, C, HW), and integers `shift` (N, G), where G divides C.
        - Output: (N, T, C, HW).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> clip = torch.tensor([1.0, 2, 3]).view(1, 3, 1, 1)
        >>> TINShift()(clip, torch.tensor([[-1]])).flatten()
        tensor([2., 3., 0.])
    """

    def forward(self, input: Tensor, shift: Tensor) -> Tensor:
        return tin_shift(input, shift)
