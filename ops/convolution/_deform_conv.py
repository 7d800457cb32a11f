"""The one operator under every published form of deformable convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cvops.ops.core._arguments import Size, per_axis
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_axes, check_divides, check_tensor

# Of a padded side and of each option, so that a position plus an offset fits in 32 bits.
MAX_SIDE = 2**28


def _output_sides(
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
    axes = ("H, W", "kh, kw", "Ho, Wo") if rank == 2 else ("D, H, W", "kd, kh, kw", "Do, Ho, Wo")
    free = (None,) * rank
    shape = check_tensor("input", input, FLOAT_DTYPES, f"N, C, {axes[0]}", None, None, *free)
    check_axes("stride", stride, rank, 1, MAX_SIDE)
    check_axes("padding", padding, rank, 0, MAX_SIDE)
    check_axes("dilation", dilation, rank, 1, MAX_SIDE)
    check_divides("groups", groups, "input's C", shape[1])
    check_divides("deform_groups", deform_groups, "input's C", shape[1])
    outputs, _, *kernel = check_tensor(
        "weight", weight, (input.dtype,), f"O, C/groups, {axes[1]}", None, shape[1] // groups, *free
    )
    check_divides("groups", groups, "weight's O", outputs)
    for side, pad, length in zip(shape[2:], padding, kernel):
        if length < 1:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; expected a kernel with taps")
        if side + 2 * pad > MAX_SIDE:
            raise ValueError(
                f"a side of the padded input is {side + 2 * pad}; expected {MAX_SIDE} at most"
            )
    sides = _output_sides(input, weight, stride, padding, dilation)
    for side in sides:
        if side < 1:
            raise ValueError(
                f"the result's size would be {tuple(sides)}; expected the padded input, "
                f"{tuple(shape[2:])} plus twice {tuple(padding)}, to hold the dilated kernel"
            )
    taps = deform_groups * math.prod(kernel)
    check_tensor(
        "offset", offset, FLOAT_DTYPES, f"N, {rank}*G*K, {axes[2]}", shape[0], rank * taps, *sides
    )
    if mask is not None:
        check_tensor("mask", mask, FLOAT_DTYPES, f"N, G*K, {axes[2]}", shape[0], taps, *sides)
    if bias is not None:
        check_tensor("bias", bias, (input.dtype,), "O", outputs)


def _output(input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape[0], weight.shape[0], *offset.shape[2:])


operator = Operator(
    "deform_conv",
    "Tensor input, Tensor offset, Tensor? mask, Tensor weight, Tensor? bias, int[] stride, "
    "int[] padding, int[] dilation, int groups, int deform_groups",
    differentiable=("input", "offset", "mask", "weight", "bias"),
    feature_maps=("input",),
    check=_check,
    output=_output,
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
    """The operator in the offset's dtype, which is how mixed precision reaches mmcv's models."""
    stride = per_axis(stride, rank)
    if len(stride) != rank:
        raise ValueError(f"deform_conv: stride is {stride}; expected {rank} values")
    tensors = _like(offset, input), offset, mask, _like(offset, weight), _like(offset, bias)
    geometry = stride, per_axis(padding, rank), per_axis(dilation, rank)
    return operator(*tensors, *geometry, groups, deform_groups)


def _like(offset: Any, tensor: Any) -> Any:
    """Anything but two float tensors is left for the operator to refuse by name."""
    if not isinstance(tensor, Tensor) or not isinstance(offset, Tensor):
        return tensor
    if tensor.dtype != offset.dtype and tensor.is_floating_point() and offset.is_floating_point():
        return tensor.to(offset.dtype)
    return tensor
