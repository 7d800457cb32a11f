"""The calls of `mmcv._ext` on feature maps and losses, for edited copies of mmcv's wrappers.

They write into their arguments. The parameters have mmcv's names, which its callers use.
"""

from __future__ import annotations

import torch
from torch import Tensor

import cvops
from cvops.compat import Declined
from cvops.compat._adapters._shared.gradients import gradients, write_into

__all__ = [
    "carafe_backward",
    "carafe_forward",
    "deform_roi_pool_backward",
    "deform_roi_pool_forward",
    "roi_align_backward",
    "roi_align_forward",
    "roi_align_rotated_backward",
    "roi_align_rotated_forward",
    "softmax_focal_loss_backward",
    "softmax_focal_loss_forward",
]


def _check_average(pool_mode: int) -> None:
    if pool_mode != 1:
        raise Declined("it pools by the maximum, and so must return where each one lies")


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    _check_average(pool_mode)
    grid = (aligned_height, aligned_width), spatial_scale, sampling_ratio
    write_into(output, cvops.roi_align(input, rois, *grid, "avg", aligned))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """The gradient needs only the input's shape, so `grad_input` stands in for the input."""
    _check_average(pool_mode)
    grid = (aligned_height, aligned_width), spatial_scale, sampling_ratio
    grad_input.add_(*gradients("roi_align", grad_output, grad_input, rois, *grid, "avg", aligned))


def roi_align_rotated_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    sample_num: int = 0,
) -> None:
    """Up to mmcv 1.4.5, `sampling_ratio` is called `sample_num`."""
    grid = (pooled_height, pooled_width), spatial_scale, sampling_ratio or sample_num
    write_into(output, cvops.roi_align_rotated(input, rois, *grid, aligned, clockwise))


def roi_align_rotated_backward(
    grad_output: Tensor,
    rois: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    sample_num: int = 0,
) -> None:
    grid = (pooled_height, pooled_width), spatial_scale, sampling_ratio or sample_num
    args = grad_input, rois, *grid, aligned, clockwise
    grad_input.add_(*gradients("roi_align_rotated", grad_output, *args))


def deform_roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    grid = (pooled_height, pooled_width), spatial_scale, sampling_ratio
    write_into(output, cvops.deform_roi_pool(input, rois, offset, *grid, gamma))


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    grid = (pooled_height, pooled_width), spatial_scale, sampling_ratio
    args = input, rois, offset if offset.numel() else None, *grid, gamma
    of_input, of_offset = gradients("deform_roi_pool", grad_output, *args)
    grad_input.add_(of_input)
    if offset.numel():
        grad_offset.add_(of_offset)


def carafe_forward(
    features: Tensor,
    masks: Tensor,
    rfeatures: Tensor,
    routput: Tensor,
    rmasks: Tensor,
    output: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> None:
    """The tensors whose names start with r are scratch. The backward pass gets `rfeatures` back."""
    write_into(rfeatures, features)
    write_into(output, cvops.carafe(features, masks, kernel_size, group_size, scale_factor))


def carafe_backward(
    top_grad: Tensor,
    rfeatures: Tensor,
    masks: Tensor,
    rtop_grad: Tensor,
    rbottom_grad_hs: Tensor,
    rbottom_grad: Tensor,
    rmask_grad: Tensor,
    bottom_grad: Tensor,
    mask_grad: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> None:
    args = rfeatures, masks, kernel_size, group_size, scale_factor
    of_features, of_masks = gradients("carafe", top_grad, *args)
    write_into(bottom_grad, of_features)
    write_into(mask_grad, of_masks)


def _as_logits(probabilities: Tensor) -> Tensor:
    """mmcv's wrapper has taken the softmax already. A zero counts as the smallest float32."""
    wide = probabilities.to(torch.promote_types(probabilities.dtype, torch.float32))
    return wide.clamp(min=torch.finfo(torch.float32).tiny).log()


def softmax_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    args = _as_logits(input), target, gamma, alpha, weight if weight.numel() else None
    write_into(output, cvops.softmax_focal_loss(*args, "none"))


def softmax_focal_loss_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    buff: Tensor,
    grad_input: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    """Writes each loss's derivative by the logits, which the caller multiplies by the gradient."""
    logits = _as_logits(input)
    args = logits, target, gamma, alpha, weight if weight.numel() else None, "none"
    write_into(grad_input, *gradients("softmax_focal_loss", logits.new_ones(len(target)), *args))
