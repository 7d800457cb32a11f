"""A leaky ReLU at a higher resolution, against aliasing (Karras et al., "StyleGAN3", 2021)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.ops.core._arguments import Size
from cvops.ops.filters.upfirdn2d import margins_of, upfirdn2d
from cvops.registry import Operator
from cvops.registry.checks import (
    FLOAT_DTYPES,
    AssertedValueError,
    asserted,
    check_axes,
    check_tensor,
)
from cvops.registry.tensors import widened

__all__ = ["filtered_lrelu"]

# These are the shapes of StyleGAN3's (up, down) filters, which have six taps per unit of their
# factor.
_FUSED_SHAPES = ((12,), (12,)), ((24,), (12,)), ((12,), (12, 12))
# A call with more padding than this goes through `upfirdn2d`.
_MAX_FUSED_PADDING = 2**12


def _check_options(
    input: Tensor, bias: Tensor | None, gain: float, slope: float, clamp: float
) -> None:
    shape = check_tensor("input", input, FLOAT_DTYPES, "N, C, H, W", None, None, None, None)
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, "C", shape[1])
    if not (0 < gain < 1e30 and 0 <= slope < 1e30 and clamp >= 0):
        raise ValueError(
            f"gain, slope and clamp are {gain}, {slope} and {clamp}; "
            "expected the first above 0, the others at least 0, and the first two finite"
        )


def _output_sides(input: Tensor, filter_up: Tensor, padding: Any) -> list[int]:
    up, (left, right, top, bottom) = filter_up.shape[0] // 6, padding
    return [
        (n * up + pad - 6 * up - 9) // 2
        for n, pad in zip(input.shape[2:], (top + bottom, left + right))
    ]


@asserted
def _check(
    input: Tensor,
    filter_up: Tensor,
    filter_down: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    gain: float,
    slope: float,
    clamp: float,
    flip_filter: bool,
) -> None:
    _check_options(input, bias, gain, slope, clamp)
    check_axes("padding", padding, 4, -_MAX_FUSED_PADDING, _MAX_FUSED_PADDING)
    for name, taps in ("filter_up", filter_up), ("filter_down", filter_down):
        check_tensor(name, taps, FLOAT_DTYPES, ", ".join("F" * taps.dim()), *[None] * taps.dim())
    if (shapes := (tuple(filter_up.shape), tuple(filter_down.shape))) not in _FUSED_SHAPES:
        raise ValueError(
            f"filter_up and filter_down have shapes {shapes}; expected one of {_FUSED_SHAPES}"
        )
    height, width = _output_sides(input, filter_up, padding)
    if height < 1 or width < 1:
        raise ValueError(
            f"with padding {tuple(padding)}, the result's size would be {(height, width)}"
        )


def _output(*, input: Tensor, filter_up: Tensor, padding: Sequence[int]) -> Tensor:
    return input.new_empty(*input.shape[:2], *_output_sides(input, filter_up, padding))


operator = Operator(
    "filtered_lrelu",
    "Tensor input, Tensor filter_up, Tensor filter_down, Tensor? bias, SymInt[4] padding, "
    "float gain, float slope, float clamp, bool flip_filter",
    differentiable=("input", "bias"),
    check=_check,
    output=_output,
)


def _is_fused(first: Tensor | None, second: Tensor | None, up: int, down: int) -> bool:
    if first is None or second is None or first.requires_grad or second.requires_grad:
        return False
    return (tuple(first.shape), tuple(second.shape)) in _FUSED_SHAPES and (
        first.shape[0],
        down,
    ) == (
        6 * up,
        2,
    )


def filtered_lrelu(
    input: Tensor,
    filter_up: Tensor | None = None,
    filter_down: Tensor | None = None,
    bias: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Size = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    use_custom_op: bool = True,
) -> Tensor:
    """Adds a bias, upsamples, applies a scaled and clamped leaky ReLU, and downsamples.

    StyleGAN3's fixed filters run as one kernel, which never stores the upsampled map. These are 12
    taps with `up=2` followed by 12 or 12 x 12 taps with `down=2`, and 24 taps with `up=4` followed
    by 12 taps with `down=2`. Other filters go through `upfirdn2d`.

    Args:
        input: (N, C, H, W).
        filter_up: the upsampling filter, in any form that `upfirdn2d` takes. Its result is
            multiplied by `up` squared, to make up for the inserted zeros.
        filter_down: the downsampling filter, in any form that `upfirdn2d` takes.
        bias: (C,) or None. It is added before the padding.
        up: the integer upsampling factor.
        down: the integer downsampling factor.
        padding: the zeros added around the upsampled map, as an int, (x, y) or (x0, x1, y0, y1).
            Negative values crop.
        gain: multiplies the upsampled map.
        slope: the leaky ReLU's negative slope. At exactly 0 the derivative is 1.
        clamp: the largest magnitude after the activation, or None for no limit.
        flip_filter: whether to correlate with both filters, and not convolve.
        use_custom_op: ignored. `cvops.use_backend` chooses a backend.

    Returns:
        (N, C, Ho, Wo) in the input's dtype, with the size that the two `upfirdn2d` steps give.

    Example:
        >>> import torch
        >>> filtered_lrelu(torch.tensor([[[[-5.0, 1, 9]]]]), gain=2, clamp=4)
        tensor([[[[-2.,  2.,  4.]]]])
    """
    if not (isinstance(up, int) and isinstance(down, int) and up >= 1 and down >= 1):
        raise AssertedValueError(
            f"filtered_lrelu: up and down are {up} and {down}; expected ints from 1"
        )
    margins: Any = tuple(int(x) for x in margins_of(padding))
    numbers = float(gain), float(slope), math.inf if clamp is None else float(clamp)
    if _is_fused(filter_up, filter_down, up, down) and all(
        abs(x) <= _MAX_FUSED_PADDING for x in margins
    ):
        return operator(input, filter_up, filter_down, bias, margins, *numbers, bool(flip_filter))
    asserted(_check_options)(input, bias, *numbers)
    maps = widened(input)
    maps = maps if bias is None else maps + bias.to(maps.dtype)[:, None, None]
    u = upfirdn2d(maps, filter_up, up, 1, margins, flip_filter, gain * up * up)
    v = torch.where(u < 0, u * slope, u)
    v = v if clamp is None else torch.where(v.abs() > clamp, v.detach().sign() * clamp, v)
    return upfirdn2d(v, filter_down, 1, down, 0, flip_filter).to(input.dtype)
