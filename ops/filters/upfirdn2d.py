"""Upsampling, filtering and downsampling in one pass, as StyleGAN resamples its images."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from cvops.ops.core._arguments import Function, Size, linear_in_first, per_axis
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_axes, check_finite, check_tensor
from cvops.registry.tensors import memory_format_of

__all__ = ["downsample2d", "filter2d", "upfirdn2d", "upsample2d"]

# These limits are far above any real use, and low enough that positions fit in 32 bits.
_MAX_FACTOR = 2**10
_MAX_SIDE = 2**28


def _output_sides(
    input: Tensor, filter: Tensor, up: Sequence[int], down: Sequence[int], padding: Sequence[int]
) -> tuple[int, int]:
    height = input.shape[2] * up[1] + padding[2] + padding[3] - filter.shape[0]
    width = input.shape[3] * up[0] + padding[0] + padding[1] - filter.shape[-1]
    return height // down[1] + 1, width // down[0] + 1


def _check(
    input: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip_filter: bool,
    gain: float,
) -> None:
    shape = check_tensor("input", input, FLOAT_DTYPES, "N, C, H, W", None, None, None, None)
    check_tensor(
        "filter", filter, FLOAT_DTYPES, "fh, fw", *(None,) * (1 if filter.dim() == 1 else 2)
    )
    if filter.numel() == 0:
        raise ValueError(f"filter has shape {tuple(filter.shape)}; expected at least one tap")
    check_axes("up", up, 2, 1, _MAX_FACTOR)
    check_axes("down", down, 2, 1, _MAX_FACTOR)
    check_axes("padding", padding, 4, -_MAX_SIDE, _MAX_SIDE)
    check_finite("gain", gain)
    if shape[2] * up[1] > _MAX_SIDE or shape[3] * up[0] > _MAX_SIDE:
        raise ValueError(
            f"input has shape {tuple(shape)}; expected sides up to {_MAX_SIDE} when upsampled"
        )
    sides = _output_sides(input, filter, up, down, padding)
    if sides[0] < 1 or sides[1] < 1:
        raise ValueError(
            f"the result's size would be {sides}; expected the upsampled and padded input to hold "
            f"the filter, {tuple(filter.shape)}"
        )


def _output(
    *, input: Tensor, filter: Tensor, up: Sequence[int], down: Sequence[int], padding: Sequence[int]
) -> Tensor:
    shape = *input.shape[:2], *_output_sides(input, filter, up, down, padding)
    layout = memory_format_of(input)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)


def _multiply_adds(
    *, input: Tensor, filter: Tensor, up: Sequence[int], down: Sequence[int], padding: Sequence[int]
) -> int:
    """Counts only the taps that meet real pixels, and not those that meet inserted zeros."""
    height, width = _output_sides(input, filter, up, down, padding)
    taps_y, taps_x = -(-filter.shape[0] // up[1]), -(-filter.shape[-1] // up[0])
    if filter.dim() == 2:
        taps = height * taps_y * taps_x
    else:
        taps = input.shape[2] * taps_x + height * taps_y
    return input.shape[0] * input.shape[1] * width * taps


_operator = Operator(
    "upfirdn2d",
    "Tensor input, Tensor filter, int[2] up, int[2] down, SymInt[4] padding, "
    "bool flip_filter, float gain",
    differentiable=("input", "filter"),
    feature_maps=("input",),
    check=_check,
    output=_output,
    saves=linear_in_first,
    multiply_adds=_multiply_adds,
)


def margins_of(padding: Size) -> tuple[int, ...]:
    """Expands an int or (x, y) to (x0, x1, y0, y1)."""
    given = per_axis(padding)
    return (given[0], given[0], given[1], given[1]) if len(given) == 2 else given


def _resample(
    input: Tensor,
    filter: Tensor | None,
    up: Size,
    down: Size,
    padding: Size,
    flip: bool,
    gain: float,
) -> Tensor:
    if filter is None:
        filter = input.new_ones(1, 1)
    factors = per_axis(up), per_axis(down)
    return _operator(input, filter, *factors, margins_of(padding), bool(flip), float(gain))


def upfirdn2d_v1(
    input: Tensor, kernel: Tensor, up: Size = 1, down: Size = 1, pad: Sequence[int] = (0, 0)
) -> Tensor:
    """Computes `cvops.upfirdn2d` with the arguments of mmcv 1.x and of StyleGAN2's ports.

    Args:
        input: (N, C, H, W).
        kernel: the filter, (fh, fw).
        up: the integer upsampling factor, as an int or (x, y).
        down: the integer downsampling factor, as an int or (x, y).
        pad: the zeros around the upsampled map, as (before, after) for both axes, or as (x0, x1,
            y0, y1). Negative values crop.

    Returns:
        (N, C, Ho, Wo), as from `cvops.upfirdn2d`.

    Example:
        >>> import torch
        >>> upfirdn2d_v1(torch.ones(1, 1, 1, 2), torch.ones(2, 2), pad=(1, 0))
        tensor([[[[1., 2.]]]])
    """
    if not isinstance(pad, (tuple, list, Sequence)) or len(pad) not in (2, 4):
        raise ValueError(f"upfirdn2d: pad is {pad}; expected two or four values")
    if kernel.dim() != 2:
        raise ValueError(f"upfirdn2d: kernel has shape {tuple(kernel.shape)}; expected (fh, fw)")
    return _resample(input, kernel, up, down, (*pad, *pad)[:4], False, 1.0)


def _in_either_form(function: Function) -> Function:
    """Sends a call with mmcv 1's keywords to `upfirdn2d_v1`, and warns of an ambiguous call."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        if "kernel" in kwargs or "pad" in kwargs:
            return upfirdn2d_v1(*args, **kwargs)
        if len(args) == 5 and not kwargs and not torch.compiler.is_compiling():
            _input, _filter, _up, _down, padding = args
            padding = per_axis(padding)
            if len(padding) == 2 and padding[0] != padding[1]:
                warnings.warn(
                    f"upfirdn2d: the padding {padding} is read as (x, y), as in mmcv 2. Write "
                    "padding=... to confirm that, or pad=... for mmcv 1's (before, after).",
                    stacklevel=2,
                )
        return function(*args, **kwargs)

    return cast(Function, wrapper)


@_in_either_form
def upfirdn2d(
    input: Tensor,
    filter: Tensor | None,
    up: Size = 1,
    down: Size = 1,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """Upsamples, applies an FIR filter, and downsamples, in one pass.

    It inserts `up - 1` zeros after each pixel, pads, convolves every channel with the same filter,
    and keeps every `down`-th pixel. The keyword `kernel=` or `pad=` selects mmcv 1's form, which is
    `cvops.compat.stylegan2.upfirdn2d`.

    Args:
        input: (N, C, H, W).
        filter: (fh, fw), of any float dtype. It is not normalised. A 1-D filter stands for its
            outer product with itself, and None for a single tap of 1.
        up: the integer upsampling factor, as an int or (x, y).
        down: the integer downsampling factor, as an int or (x, y).
        padding: the zeros around the upsampled map, as an int, (x, y) or (x0, x1, y0, y1). Negative
            values crop.
        flip_filter: whether to correlate with the filter, and not convolve.
        gain: multiplies the result.
        use_custom_op: ignored. `cvops.use_backend` chooses a backend.

    Returns:
        (N, C, Ho, Wo), where `Ho = (H * up_y + y0 + y1 - fh) // down_y + 1`, and Wo likewise. It
        has the input's dtype, and is channels-last if the input is.

    Example:
        >>> import torch
        >>> input, filter = torch.tensor([[[[2.0, 4]]]]), torch.tensor([[0.5, 1, 0.5]])
        >>> upfirdn2d(input, filter, up=(2, 1), padding=(1, 0))
        tensor([[[[2., 3., 4., 2.]]]])
    """
    return _resample(input, filter, up, down, padding, flip_filter, gain)


def _centred_padding(filter: Tensor | None, padding: Size, up: Size, down: Size) -> list[int]:
    """Adds to `padding` what makes the result's size the input's size times `up` over `down`."""
    margins, factors = list(margins_of(padding)), (per_axis(up), per_axis(down))
    if len(margins) != 4 or len(factors[0]) != 2 or len(factors[1]) != 2:
        # The operator will reject these, and name the argument.
        return margins
    lengths = (1, 1) if filter is None or not filter.dim() else (filter.shape[-1], filter.shape[0])
    for axis, (length, up_factor, down_factor) in enumerate(zip(lengths, *factors)):
        margins[2 * axis] += (length + up_factor - down_factor) // 2
        margins[2 * axis + 1] += (length - up_factor - down_factor + 1) // 2
    return margins


def filter2d(
    input: Tensor,
    filter: Tensor | None,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """Filters every channel with `upfirdn2d`, padded so that the map keeps its size.

    Args:
        input: (N, C, H, W).
        filter: (fh, fw), of any float dtype. It is not normalised. A 1-D filter stands for its
            outer product with itself, and None for a single tap of 1.
        padding: further zeros around the map, as an int, (x, y) or (x0, x1, y0, y1). Negative
            values crop.
        flip_filter: whether to correlate with the filter, and not convolve.
        gain: multiplies the result.
        use_custom_op: ignored. `cvops.use_backend` chooses a backend.

    Returns:
        (N, C, H, W) if `padding` is 0, in the input's dtype.

    Example:
        >>> import torch
        >>> filter2d(torch.ones(1, 1, 1, 3), torch.ones(1, 3))
        tensor([[[[2., 3., 2.]]]])
    """
    return _resample(
        input, filter, 1, 1, _centred_padding(filter, padding, 1, 1), flip_filter, gain
    )


def upsample2d(
    input: Tensor,
    filter: Tensor | None,
    up: Size = 2,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """Upsamples with `upfirdn2d`, padded so that the map's size is multiplied by `up`.

    The result is also multiplied by the factors of both axes, to make up for the inserted zeros.

    Args:
        input: (N, C, H, W).
        filter: (fh, fw), of any float dtype. It is not normalised. A 1-D filter stands for its
            outer product with itself, and None for a single tap of 1.
        up: the integer upsampling factor, as an int or (x, y).
        padding: further zeros around the upsampled map, as an int, (x, y) or (x0, x1, y0, y1).
            Negative values crop.
        flip_filter: whether to correlate with the filter, and not convolve.
        gain: multiplies the result.
        use_custom_op: ignored. `cvops.use_backend` chooses a backend.

    Returns:
        (N, C, H * up_y, W * up_x) if `padding` is 0, in the input's dtype.

    Example:
        >>> import torch
        >>> upsample2d(torch.tensor([[[[1.0, 2]]]]), torch.tensor([0.5, 0.5]))
        tensor([[[[1., 1., 2., 2.],
                  [1., 1., 2., 2.]]]])
    """
    for factor in per_axis(up):
        gain = gain * factor
    return _resample(
        input, filter, up, 1, _centred_padding(filter, padding, up, 1), flip_filter, gain
    )


def downsample2d(
    input: Tensor,
    filter: Tensor | None,
    down: Size = 2,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """Downsamples with `upfirdn2d`, padded so that the map's size is divided by `down`.

    Args:
        input: (N, C, H, W).
        filter: (fh, fw), of any float dtype. It is not normalised. A 1-D filter stands for its
            outer product with itself, and None for a single tap of 1.
        down: the integer downsampling factor, as an int or (x, y).
        padding: further zeros around the input, as an int, (x, y) or (x0, x1, y0, y1). Negative
            values crop.
        flip_filter: whether to correlate with the filter, and not convolve.
        gain: multiplies the result.
        use_custom_op: ignored. `cvops.use_backend` chooses a backend.

    Returns:
        (N, C, H // down_y, W // down_x) if `padding` is 0, in the input's dtype.

    Example:
        >>> import torch
        >>> downsample2d(torch.arange(8.0).view(1, 1, 2, 4), torch.tensor([0.5, 0.5]))
        tensor([[[[2.5000, 4.5000]]]])
    """
    return _resample(
        input, filter, 1, down, _centred_padding(filter, padding, 1, down), flip_filter, gain
    )
