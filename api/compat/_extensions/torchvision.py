"""`torchvision.ops`, whose layers and models call these functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops.compat import torchvision
from cvops.compat._extensions.pyramids import of_torchvision
from cvops.compat._patching import instead_of, rebind
from cvops.ops.core._arguments import Size


class _WithGradientOf(torch.autograd.Function):
    """Returns `values`, and sends their gradient to `other`, which has the same shape."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, other: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _ps_roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Size, spatial_scale: float = 1.0
) -> Tensor:
    """Keeps torchvision's gradient, so that a program trains as it does without cvops.

    torchvision's forward pass leaves out the map's last row and column, but its backward pass is
    that of pooling the whole map.
    """
    arguments = torchvision.as_rois(boxes), output_size, spatial_scale
    if not (input.requires_grad and torch.is_grad_enabled()):
        return cvops.ps_roi_pool(input, *arguments, skip_last=True)
    values = cvops.ps_roi_pool(input.detach(), *arguments, skip_last=True)
    return _WithGradientOf.apply(values, cvops.ps_roi_pool(input, *arguments))


_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "torchvision.ops.boxes": {"nms": torchvision.nms, "batched_nms": torchvision.batched_nms},
    "torchvision.ops.deform_conv": {"deform_conv2d": torchvision.deform_conv2d},
    "torchvision.ops.poolers": {"_multiscale_roi_align": of_torchvision},
    "torchvision.ops.ps_roi_align": {"ps_roi_align": torchvision.ps_roi_align},
    "torchvision.ops.ps_roi_pool": {"ps_roi_pool": _ps_roi_pool},
    "torchvision.ops.roi_align": {"roi_align": torchvision.roi_align},
    "torchvision.ops.roi_pool": {"roi_pool": torchvision.roi_pool},
}
# By the full name of what was patched: how to undo that.
patched: dict[str, Callable[[], None]] = {}


def _patch(module: ModuleType) -> None:
    for name, ours in _FUNCTIONS[module.__name__].items():
        theirs = getattr(module, name)
        rebind(module, {name: instead_of(theirs, ours, lenient=True)})
        patched[f"{module.__name__}.{name}"] = partial(rebind, module, {name: theirs})
