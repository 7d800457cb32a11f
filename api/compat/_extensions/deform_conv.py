"""The deformable convolution of mmdetection 1, which BasicSR, EDVR and detectron2 carry."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from cvops.compat._extensions._gradients import gradients, write_into
from cvops.compat._patching import has_arguments, holds_an_extension, instead_of, rebind
from cvops.ops.convolution._deform_conv import convolve, operator
from cvops.ops.convolution._larger_offsets import as_read, gradient_of_whole
from cvops.ops.core._arguments import Size, per_axis

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]


def height_first(sizes: Sequence[int]) -> tuple[Sequence[int], ...]:
    """Stride, padding and dilation, from eight numbers that start with the kernel's size."""
    return tuple(sizes[2:4]), tuple(sizes[4:6]), tuple(sizes[6:8])


def _width_first(sizes: Sequence[int]) -> tuple[Sequence[int], ...]:
    return tuple(pair[::-1] for pair in height_first(sizes))


def modulated(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """The operator, with an offset and a mask that may be larger than its result."""
    _bias, *geometry, _groups, _deform_groups = rest
    offset, mask = (as_read(each, x, weight, *geometry) for each in (offset, mask))
    return operator(x, offset, mask, weight, *rest)


def modulated_gradients(
    grad: Tensor, x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, *rest: Any
) -> list[Tensor]:
    _bias, *geometry, _groups, _deform_groups = rest
    read = (as_read(each, x, weight, *geometry) for each in (offset, mask))
    found = gradients("deform_conv", grad, x, *read, weight, *rest)
    found[1:3] = gradient_of_whole(found[1], offset), gradient_of_whole(found[2], mask)
    return found


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """cvops' function of that name, with an offset and a mask that may exceed its result."""
    geometry = per_axis(stride), per_axis(padding), per_axis(dilation)
    offset, mask = (as_read(each, input, weight, *geometry) for each in (offset, mask))
    return convolve(2, input, offset, mask, weight, bias, *geometry, groups, deform_groups)


def deform_conv_forward(x: Tensor, weight: Tensor, offset: Tensor, out: Tensor, *rest: Any) -> None:
    _columns, _ones, *sizes, groups, deform_groups, _step = rest
    options = *_width_first(sizes), groups, deform_groups
    write_into(out, operator(x, offset, None, weight, None, *options))


def deform_conv_backward_input(x: Tensor, offset: Tensor, grad: Tensor, *rest: Any) -> None:
    x_grad, offset_grad, weight, _columns, *sizes, groups, deform_groups, _step = rest
    args = x, offset, None, weight, None, *_width_first(sizes), groups, deform_groups
    found = gradients("deform_conv", grad, *args, needs=(True, True, False, False, False))
    x_grad.add_(found[0])
    offset_grad.copy_(found[1])


def deform_conv_backward_parameters(x: Tensor, offset: Tensor, grad: Tensor, *rest: Any) -> None:
    weight_grad, _columns, _ones, *sizes, groups, deform_groups, factor, _step = rest
    # The weight is not passed, and its own gradient reads only its shape.
    args = x, offset, None, weight_grad, None, *_width_first(sizes), groups, deform_groups
    found = gradients("deform_conv", grad, *args, needs=(False, False, False, True, False))
    weight_grad.add_(found[3], alpha=factor)


def modulated_deform_conv_forward(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> None:
    _ones, offset, mask, out, _columns, *sizes, groups, deform_groups, has_bias = rest
    tensors = x, offset, mask, weight, bias if has_bias else None
    write_into(out, modulated(*tensors, *height_first(sizes), groups, deform_groups))


def modulated_deform_conv_backward(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> None:
    _ones, offset, mask, _columns, x_grad, weight_grad, bias_grad, offset_grad, mask_grad = rest[:9]
    grad, *sizes, groups, deform_groups, has_bias = rest[9:]
    tensors = x, offset, mask, weight, bias if has_bias else None
    found = modulated_gradients(grad, *tensors, *height_first(sizes), groups, deform_groups)
    x_grad.add_(found[0])
    offset_grad.copy_(found[1])
    mask_grad.copy_(found[2])
    weight_grad.add_(found[3])
    if has_bias:
        bias_grad.add_(found[4])


def _plain(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deformable_groups: int = 1,
    im2col_step: int = 64,
) -> Tensor:
    options = stride, padding, dilation, groups, deformable_groups
    return convolve(2, input, offset, None, weight, None, *options)


_OPTIONS = "stride padding dilation groups deformable_groups"
_WRAPPERS: dict[str, tuple[Any, str]] = {
    "deform_conv": (_plain, f"ctx input offset weight {_OPTIONS} im2col_step"),
    "modulated_deform_conv": (
        modulated_deform_conv2d,
        f"ctx input offset mask weight bias {_OPTIONS}",
    ),
}


def _patch(module: ModuleType) -> None:
    """Each of the two names is the `apply` of a Function that raises off CUDA."""
    if not holds_an_extension(module):
        return
    for name, (ours, arguments) in _WRAPPERS.items():
        theirs: Any = vars(module).get(name)
        if has_arguments(getattr(getattr(theirs, "__self__", None), "forward", None), arguments):
            rebind(module, {name: instead_of(theirs, ours)})
