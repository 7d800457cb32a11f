"""The deformable convolution of mmdetection 1, which BasicSR, EDVR and detectron2 carry.

The parameters have the names of `mmcv._ext`, whose callers pass the numbers by keyword.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType

from torch import Tensor

from cvops.compat import Adapter
from cvops.compat._adapters._shared.gradients import gradients, write_into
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


def modulated(
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Sequence[int]],
    groups: int,
    deform_groups: int,
) -> Tensor:
    """The operator, with an offset and a mask that may be larger than its result.

    `geometry` is the stride, the padding and the dilation, each as (height, width).
    """
    offset, mask = (as_read(each, x, weight, *geometry) for each in (offset, mask))
    return operator(x, offset, mask, weight, bias, *geometry, groups, deform_groups)


def modulated_gradients(
    grad: Tensor,
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Sequence[int]],
    groups: int,
    deform_groups: int,
) -> list[Tensor]:
    """Returns the gradients of `modulated` with respect to its five tensors."""
    read = (as_read(each, x, weight, *geometry) for each in (offset, mask))
    of_x, of_offset, of_mask, of_weight, of_bias = gradients(
        "deform_conv", grad, x, *read, weight, bias, *geometry, groups, deform_groups
    )
    of_offset, of_mask = gradient_of_whole(of_offset, offset), gradient_of_whole(of_mask, mask)
    return [of_x, of_offset, of_mask, of_weight, of_bias]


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


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    options = (dH, dW), (padH, padW), (dilationH, dilationW), group, deformable_group
    write_into(output, operator(input, offset, None, weight, None, *options))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradInput: Tensor,
    gradOffset: Tensor,
    weight: Tensor,
    columns: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    options = (dH, dW), (padH, padW), (dilationH, dilationW), group, deformable_group
    args = input, offset, None, weight, None, *options
    of_input, of_offset, _of_mask, _of_weight, _of_bias = gradients(
        "deform_conv", gradOutput, *args, needs=(True, True, False, False, False)
    )
    gradInput.add_(of_input)
    gradOffset.copy_(of_offset)


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradWeight: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    scale: float,
    im2col_step: int,
) -> None:
    options = (dH, dW), (padH, padW), (dilationH, dilationW), group, deformable_group
    # The caller passes no weight. Its gradient needs only its shape, so gradWeight stands in for
    # it.
    args = input, offset, None, gradWeight, None, *options
    _of_input, _of_offset, _of_mask, of_weight, _of_bias = gradients(
        "deform_conv", gradOutput, *args, needs=(False, False, False, True, False)
    )
    gradWeight.add_(of_weight, alpha=scale)


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    geometry = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    tensors = input, offset, mask, weight, bias if with_bias else None
    write_into(output, modulated(*tensors, geometry, group, deformable_group))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    geometry = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    tensors = input, offset, mask, weight, bias if with_bias else None
    of_input, of_offset, of_mask, of_weight, of_bias = modulated_gradients(
        grad_output, *tensors, geometry, group, deformable_group
    )
    grad_input.add_(of_input)
    grad_offset.copy_(of_offset)
    grad_mask.copy_(of_mask)
    grad_weight.add_(of_weight)
    if with_bias:
        grad_bias.add_(of_bias)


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


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "deform_conv": _plain,
    "modulated_deform_conv": modulated_deform_conv2d,
}


def divert_functions(
    adapter: Adapter, module: ModuleType, known: Mapping[str, Collection[str]]
) -> None:
    """Diverts a wrapper's two functions, each the `apply` of a Function that needs CUDA.

    `known` has the fingerprints of each function's known versions.
    """
    for name, ours in _FUNCTIONS.items():
        with adapter.attempt(module.__name__):
            adapter.require_known(module, [name], known[name])
            adapter.divert(module, name, ours)
