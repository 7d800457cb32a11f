"""The single operator that every published form of deformable convolution calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cvops.ops.core._arguments import Size, per_axis
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_axes, check_divides, check_tensor
from cvops.registry.tensors import Outline

# This limits a padded side, a stride, a padding and a dilation, so that a position plus an offset
# fits in 32 bits.
MAX_SIDE = 2**28
# For each rank, these are the axes of input, weight, offset and mask, as errors name them.
_AXES = {
    2: ("N, C, H, W", "O, C/groups, kh, kw", "N, 2*G*K, Ho, Wo", "N, G*K, Ho, Wo"),
    3: ("N, C, D, H, W", "O, C/groups, kd, kh, kw", "N, 3*G*K, Do, Ho, Wo", "N, G*K, Do, Ho, Wo"),
}


def output_sides(
    input: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    axes = zip(input.shape[2:], weight.shape[2:], stride, padding, dilation)
    return [(side + 2 * p - d * (k - 1) - 1) // s + 1 for side, k, s, p, d in axes]


def _check(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> None:
    rank = len(stride)
    if rank not in (2, 3):
        raise ValueError(f"stride is {tuple(stride)}; expected 2 or 3 values, one an axis")
    axes = _AXES[rank]
    free = (None,) * rank
    shape = check_tensor("input", input, FLOAT_DTYPES, axes[0], None, None, *free)
    check_axes("stride", stride, rank, 1, MAX_SIDE)
    check_axes("padding", padding, rank, 0, MAX_SIDE)
    check_axes("dilation", dilation, rank, 1, MAX_SIDE)
    check_divides("groups", groups, "input's C", shape[1])
    check_divides("deform_groups", deform_groups, "input's C", shape[1])
    outputs, _, *kernel = check_tensor(
        "weight", weight, (input.dtype,), axes[1], None, shape[1] // groups, *free
    )
    check_divides("groups", groups, "weight's O", outputs)
    for side, pad, length in zip(shape[2:], padding, kernel):
        if length < 1:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; expected a kernel with taps")
        if side + 2 * pad > MAX_SIDE:
            raise ValueError(
                f"a side of the padded input is {side + 2 * pad}; expected {MAX_SIDE} at most"
            )
    sides = output_sides(input, weight, stride, padding, dilation)
    for side in sides:
        if side < 1:
            raise ValueError(
                f"the result's size would be {tuple(sides)}; expected the padded input, "
                f"{tuple(shape[2:])} plus twice {tuple(padding)}, to hold the dilated kernel"
            )
    taps = deform_groups * math.prod(kernel)
    check_tensor("offset", offset, FLOAT_DTYPES, axes[2], shape[0], rank * taps, *sides)
    if mask is not None:
        check_tensor("mask", mask, FLOAT_DTYPES, axes[3], shape[0], taps, *sides)
    if bias is not None:
        check_tensor("bias", bias, (input.dtype,), "O", outputs)


def _output(*, input: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    return input.new_empty(input.shape[0], weight.shape[0], *offset.shape[2:])


def _saved(
    needs: list[bool],
    _: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> tuple[Any, ...]:
    _needs_input, needs_offset, needs_mask, needs_weight, _needs_bias = needs
    maps = input if needs_offset or needs_mask or needs_weight else Outline(input)
    return maps, offset, mask, weight, bias if bias is None else Outline(bias), *options


def _multiply_adds(*, input: Tensor, offset: Tensor, weight: Tensor) -> int:
    """Counts the GEMM, and the interpolation corners of each sample."""
    samples, corners = input.shape[1] * math.prod(weight.shape[2:]), 2 ** (input.dim() - 2)
    return input.shape[0] * math.prod(offset.shape[2:]) * (weight.numel() + samples * corners)


operator = Operator(
    "deform_conv",
    "Tensor input, Tensor offset, Tensor? mask, Tensor weight, Tensor? bias, int[] stride, "
    "SymInt[] padding, int[] dilation, SymInt groups, SymInt deform_groups",
    differentiable=("input", "offset", "mask", "weight", "bias"),
    feature_maps=("input",),
    check=_check,
    output=_output,
    saves=_saved,
    multiply_adds=_multiply_adds,
)


def convolve(
    rank: int,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    dilation: Size,
    groups: int,
    deform_groups: int,
) -> Tensor:
    """Calls the operator after casting the input, weight and bias to the offset's dtype.

    mmcv's models rely on that cast for mixed precision. A float64 input is never narrowed.
    """
    stride = per_axis(stride, rank)
    if len(stride) != rank:
        raise ValueError(f"deform_conv: stride is {stride}; expected {rank} values")
    input = _like(offset, input, keeps_float64=True)
    tensors = input, offset, mask, _like(input, weight), _like(input, bias)
    geometry = stride, per_axis(padding, rank), per_axis(dilation, rank)
    return operator(*tensors, *geometry, groups, deform_groups)


@fx.wrap
def _like(model: Any, tensor: Any, keeps_float64: bool = False) -> Any:
    """Casts `tensor` to the dtype of `model`, if both are floating-point tensors.

    Anything else is returned unchanged, so that the operator can reject it by name.
    """
    if not isinstance(tensor, Tensor) or not isinstance(model, Tensor):
        return tensor
    if tensor.dtype == model.dtype or (keeps_float64 and tensor.dtype == torch.float64):
        return tensor
    are_floats = tensor.is_floating_point() and model.is_floating_point()
    return tensor.to(model.dtype) if are_floats else tensor
