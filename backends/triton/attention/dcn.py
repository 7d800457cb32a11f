"""DCNv3 and DCNv4, as deformable attention over a single level."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.triton import backend
from cvops.backends.triton.attention import _launcher


def _points(geometry: Sequence[Tensor], taps: int) -> tuple[Tensor, Tensor]:
    """Returns where the offsets and the masks start. DCNv4 has them in one tensor."""
    offset = geometry[0].contiguous()
    return offset, geometry[1].contiguous() if geometry[1:] else offset.view(-1)[2 * taps :]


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
    _, rows, columns, length = geometry[0].shape
    taps = kernel_size[0] * kernel_size[1] - remove_center
    value = input.reshape(batch, height * width, groups, channels // groups)
    return _launcher.Problem(
        *(value, None, None, *_points(geometry, taps), None, rows * columns, 1, taps),
        packed_length=length if len(geometry) == 1 else 0,
        sides=(height, width, columns, float(offset_scale)),
        window=(*map(tuple, (kernel_size, stride, padding, dilation)), remove_center),
    )


def _forward(input: Tensor, geometry: Sequence[Tensor], *window: Any) -> Tensor:
    problem = _problem(input.contiguous(), geometry, *window)
    return _launcher.forward(problem, (*geometry[0].shape[:3], input.shape[3]))


def _backward(grad: Tensor, input: Tensor, geometry: Sequence[Tensor], *rest: Any) -> list[Any]:
    *window, (needs_input, *needs) = rest
    # If only the input needs a gradient, its values were not saved, and are not read.
    problem = _problem(input.contiguous() if any(needs) else input, geometry, *window)
    gradients: list[Any] = [x.new_empty(x.shape) if any(needs) else None for x in geometry]
    if any(needs) and problem.packed_length:  # DCNv4's rows may end in padding.
        gradients[0][..., 3 * problem.value.shape[2] * problem.points :].zero_()
    grad_points = _points(gradients, problem.points) if any(needs) else (None, None)
    grad_input = _launcher.backward(problem, grad, needs_input, *grad_points)
    return [None if grad_input is None else grad_input.view(input.shape), *gradients]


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
