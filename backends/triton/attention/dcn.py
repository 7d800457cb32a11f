"""DCNv3 and DCNv4, as deformable attention over a single level."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.triton import backend
from cvops.backends.triton.attention import _launcher


def _points(tensors: Sequence[Tensor], groups: int, taps: int) -> tuple[Tensor, Tensor]:
    """Views DCNv3's offsets and masks, or DCNv4's one tensor of both, as locations and weights."""
    offset, mask = tensors[0], tensors[-1]
    batch, rows, columns, length = offset.shape
    shape = batch, rows * columns, groups, 1, taps
    if len(tensors) == 2:
        return offset.view(*shape, 2), mask.view(shape)
    strides = rows * columns * length, length, 3 * taps, 0
    masks = offset.as_strided(shape, (*strides, 1), offset.storage_offset() + 2 * taps)
    return offset.as_strided((*shape, 2), (*strides, 2, 1)), masks


def _problem(
    input: Tensor,
    geometry: Sequence[Tensor],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offset_scale: float,
    remove_center: bool,
) -> _launcher.Problem:
    batch, height, width, channels = input.shape
    taps = kernel_size[0] * kernel_size[1] - remove_center
    return _launcher.Problem(
        input.view(batch, height * width, groups, channels // groups),
        *(None, None, *_points([each.contiguous() for each in geometry], groups, taps)),
        sides=(height, width, geometry[0].shape[2], float(offset_scale)),
        window=(*map(tuple, (kernel_size, stride, padding, dilation)), remove_center),
    )


def _forward(input: Tensor, geometry: Sequence[Tensor], *window: Any) -> Tensor:
    problem = _problem(input.contiguous(), geometry, *window)
    return _launcher.forward(problem, (*geometry[0].shape[:3], input.shape[3]))


def _backward(grad: Tensor, input: Tensor, geometry: Sequence[Tensor], *rest: Any) -> list[Any]:
    *window, (needs_input, *needs) = rest
    if not any(needs):  # The input's values were not saved, and are not read.
        problem = _problem(input.new_empty(()).expand(input.shape), geometry, *window)
        return [_launcher.backward(problem, grad, True, None, None).view(input.shape), None, None]
    problem = _problem(input.contiguous(), geometry, *window)
    _, _, groups, _, taps = problem.weights.shape
    gradients = [each.new_empty(each.shape) for each in geometry]
    if len(geometry) == 1:  # DCNv4's last axis may end in padding.
        gradients[0][..., 3 * groups * taps :].zero_()
    grad_input = _launcher.backward(problem, grad, needs_input, *_points(gradients, groups, taps))
    return [grad_input.view(input.shape) if needs_input else None, *gradients]


def _refuse(input: Tensor, *geometry: Tensor) -> str | None:
    pixels = torch.sym_max(*(x.shape[1] * x.shape[2] for x in (input, geometry[0])))
    return _launcher.refusal([input, *geometry], pixels, input.shape[3])


backend.register(
    "dcnv3",
    lambda input, offset, mask, *rest: _forward(input, [offset, mask], *rest),
    lambda grad, input, offset, mask, *rest: _backward(grad, input, [offset, mask], *rest),
    lambda *, input, offset, mask: _refuse(input, offset, mask),
)
backend.register(
    "dcnv4",
    lambda input, offset_mask, *rest: _forward(input, [offset_mask], *rest),
    lambda grad, input, offset_mask, *rest: _backward(grad, input, [offset_mask], *rest),
    lambda *, input, offset_mask: _refuse(input, offset_mask),
)
