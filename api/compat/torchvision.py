"""`torchvision.ops`' RoI pooling, NMS and deformable convolution, with its arguments and results.

Import them from here in its place, which needs no torchvision, or `install()` them inside it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

import cvops
from cvops.compat import _import_hook
from cvops.ops.boxes import _nms
from cvops.ops.convolution._deform_conv import operator as deform_conv
from cvops.ops.convolution._deform_conv_layer import DeformConvLayer
from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.roi.roi_pool import roi_pool_rounded

__all__ = [
    "DeformConv2d",
    "RoIAlign",
    "RoIPool",
    "batched_nms",
    "deform_conv2d",
    "install",
    "nms",
    "roi_align",
    "roi_pool",
    "uninstall",
]


def install() -> list[str]:
    """Puts these under torchvision's own, before or after it is imported. Returns what is patched.

    Its own still run for scripting, tracing and export, for quantized tensors and subclasses, on
    devices where cvops has no native kernel, and for arguments that cvops refuses.
    """
    from cvops.compat._extensions.torchvision import patched

    _import_hook.install("torchvision")
    return sorted(patched)


def uninstall() -> None:
    """Gives torchvision its own functions back."""
    from cvops.compat._extensions.torchvision import patched

    _import_hook.uninstall("torchvision")
    while patched:
        patched.popitem()[1]()


@fx.wrap
def as_rois(boxes: Tensor | Sequence[Tensor]) -> Tensor:
    if not isinstance(boxes, (list, tuple)):
        return boxes  # type: ignore[return-value]
    if not boxes or any(each.dim() != 2 or each.shape[1] != 4 for each in boxes):
        shapes = [tuple(each.shape) for each in boxes]
        raise ValueError(f"boxes have shapes {shapes}; expected an (L, 4) for each image")
    # Sixteen bits cannot count the images of a large batch.
    wide = torch.promote_types(boxes[0].dtype, torch.float32)
    return torch.cat([F.pad(each.to(wide), (1, 0), value=i) for i, each in enumerate(boxes)])


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`cvops.roi_align`'s average, of boxes (K, 5) or of a list with an (L, 4) for each image.

    Example:
        >>> input = torch.arange(8.0).view(1, 1, 2, 4)
        >>> roi_align(input, [torch.tensor([[0.0, 0, 4, 2]])], (1, 2), aligned=True)
        tensor([[[[2.5000, 4.5000]]]])
    """
    grid = output_size, spatial_scale, sampling_ratio
    return cvops.roi_align(input, as_rois(boxes), *grid, "avg", aligned)


def roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Size, spatial_scale: float = 1.0
) -> Tensor:
    """`cvops.roi_pool` with scaled corners rounded, half away from zero, and at least one pixel.

    Example:
        >>> input = torch.arange(8.0).view(1, 1, 2, 4)
        >>> roi_pool(input, [torch.tensor([[0.0, 0, 1.4, 0.4]])], 1)
        tensor([[[[1.]]]])
    """
    return roi_pool_rounded(input, as_rois(boxes), output_size, spatial_scale)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices of the boxes (N, 4) that no better kept one overlaps by more, best first.

    Equal scores keep their order, and NaN is the best.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]])
        >>> nms(boxes, torch.tensor([0.5, 0.9, 0.7]), 0.5)
        tensor([1, 2])
    """
    return _suppress(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in which boxes with different `idxs` (N,) never meet.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5]])
        >>> batched_nms(boxes, torch.tensor([0.5, 0.9]), torch.tensor([0, 1]), 0.5)
        tensor([1, 0])
    """
    classes = idxs.unique(return_inverse=True)[1] if idxs.is_floating_point() else idxs
    return _suppress(boxes, scores, classes.to(boxes.device, torch.int64), iou_threshold)


def _suppress(boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    if boxes.is_cpu and boxes.dtype != torch.float64 and math.isfinite(threshold):
        # There torchvision compares a float32 overlap with a double: the same as with this float32.
        fraction, exponent = math.frexp(threshold)
        threshold = math.ldexp(math.floor(fraction * 2**24), exponent - 24)
    ranks = scores.detach().nan_to_num(math.inf, torch.finfo(scores.dtype).max, -math.inf)
    return _nms.upright(boxes, ranks, classes, float(threshold), -1, 0, 0.0)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = (1, 1),
    padding: Size = (0, 0),
    dilation: Size = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`cvops.modulated_deform_conv2d` with an optional mask, and groups that follow from shapes.

    Under autocast it runs in float32, and returns input's dtype.

    Example:
        >>> input = torch.ones(1, 1, 3, 3)
        >>> deform_conv2d(input, torch.zeros(1, 18, 1, 1), input, torch.ones(1))
        tensor([[[[10.]]]])
    """
    geometry = per_axis(stride), per_axis(padding), per_axis(dilation)
    operands = _operands(input, offset, mask, weight, bias)
    # torch.fx can index a result, but cannot iterate over it.
    *tensors, groups, deform_groups = (operands[i] for i in range(7))
    return deform_conv(*tensors, *geometry, groups, deform_groups).to(input.dtype)


@fx.wrap
def _operands(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None
) -> tuple[Any, ...]:
    """Those five as the op takes them, and the two counts of groups."""
    if not input.dim() == offset.dim() == weight.dim() == 4 or 0 in weight.shape[1:]:
        shapes = [tuple(each.shape) for each in (input, offset, weight)]
        raise ValueError(
            f"deform_conv2d: input, offset and weight have shapes {shapes}; "
            "expected four axes each, and a kernel with taps"
        )
    groups = input.shape[1] // weight.shape[1]
    deform_groups = offset.shape[1] // (2 * weight.shape[2] * weight.shape[3])
    tensors: list[Any] = [input, offset, mask, weight, bias]
    device = input.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        tensors = [x if x is None or x.dtype == torch.float64 else x.float() for x in tensors]
    input, offset, mask, weight, bias = tensors
    if offset.requires_grad and torch.is_grad_enabled():
        offset = _off_the_edge(offset)
    return input, offset, mask, weight, bias, max(groups, 1), max(deform_groups, 1)


def _off_the_edge(offset: Tensor) -> Tensor:
    """A new layer's taps in the padding lie at exactly -1, where torchvision has the slope into
    the map and cvops none. This moves zero offsets by the gap between -1 and the next float."""
    return offset.add(offset == 0, alpha=2.0 ** (-53 if offset.dtype == torch.float64 else -24))


class RoIAlign(nn.Module):
    """`roi_align` as a layer."""

    def __init__(
        self, output_size: Size, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        grid = self.output_size, self.spatial_scale, self.sampling_ratio
        return roi_align(input, rois, *grid, self.aligned)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale", "sampling_ratio", "aligned")


class RoIPool(nn.Module):
    """`roi_pool` as a layer."""

    def __init__(self, output_size: Size, spatial_scale: float) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale")


class DeformConv2d(DeformConvLayer):
    """`deform_conv2d` as a layer, which starts as `nn.Conv2d` does."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, 1, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1:].numel() ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        geometry = self.stride, self.padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, *geometry, mask)
