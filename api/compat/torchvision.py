"""RoI pooling, NMS and deformable convolution with the arguments and results of `torchvision.ops`.

Import them from here instead of from `torchvision.ops`, which works without torchvision installed.
Or call `install()`, which makes torchvision's own functions run on cvops.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

import cvops
from cvops.compat._adapters.libraries.torchvision import adapter
from cvops.ops.boxes import _nms
from cvops.ops.convolution._deform_conv import operator as deform_conv
from cvops.ops.convolution._deform_conv_layer import DeformConvLayer
from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.roi.roi_pool import roi_pool_rounded

__all__ = [
    "DeformConv2d",
    "PSRoIAlign",
    "PSRoIPool",
    "RoIAlign",
    "RoIPool",
    "batched_nms",
    "deform_conv2d",
    "install",
    "nms",
    "ps_roi_align",
    "ps_roi_pool",
    "roi_align",
    "roi_pool",
    "uninstall",
]


def install() -> list[str]:
    """Makes the functions of `torchvision.ops` run on cvops, before or after it is imported.

    torchvision's own code still runs for scripting, tracing and export, for quantized tensors and
    tensor subclasses, on devices where cvops has no native kernel, and for dtypes and sizes that
    cvops does not take.

    Returns:
        The full names of the functions patched so far. The list is empty if torchvision has not
        been imported yet.
    """
    adapter.install()
    return sorted(adapter.originals)


def uninstall() -> None:
    """Undoes `install()`, and restores torchvision's own functions."""
    adapter.uninstall()


@fx.wrap
def as_rois(boxes: Tensor | Sequence[Tensor]) -> Tensor:
    """Joins a list of per-image boxes into one (K, 5) tensor, and returns a tensor as it is."""
    if not isinstance(boxes, (list, tuple)):
        return boxes  # type: ignore[return-value]
    if not boxes or any(each.dim() != 2 or each.shape[1] != 4 for each in boxes):
        shapes = [tuple(each.shape) for each in boxes]
        raise ValueError(f"boxes have shapes {shapes}; expected an (L, 4) for each image")
    # A 16-bit float cannot hold the image indices of a large batch exactly.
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
    """Divides each box into bins, and averages a grid of bilinear samples in each bin.

    Args:
        input: The feature maps, of shape (N, C, H, W).
        boxes: A tensor of shape (K, 5), as (image index, x1, y1, x2, y2), or a list with one tensor
            of shape (L, 4) for each image.
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.
        sampling_ratio: The number of samples along each side of a bin. If it is not positive,
            each side gets its length in pixels, rounded up.
        aligned: Whether pixel i covers the interval [i, i + 1). Otherwise it is the point i, and
            every box is at least one pixel high and wide.

    Returns:
        A tensor of shape (K, C, ph, pw) in the dtype of `input`.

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
    """Divides each box into bins, and takes the largest pixel that each bin overlaps.

    Unlike `cvops.roi_pool`, this rounds a box's scaled corners to whole pixels, with halves away
    from zero, and makes every box at least one pixel high and wide.

    Args:
        input: The feature maps, of shape (N, C, H, W).
        boxes: A tensor of shape (K, 5), as (image index, x1, y1, x2, y2), or a list with one tensor
            of shape (L, 4) for each image.
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.

    Returns:
        A tensor of shape (K, C, ph, pw) in the dtype of `input`.

    Example:
        >>> input = torch.arange(8.0).view(1, 1, 2, 4)
        >>> roi_pool(input, [torch.tensor([[0.0, 0, 1.4, 0.4]])], 1)
        tensor([[[[1.]]]])
    """
    return roi_pool_rounded(input, as_rois(boxes), output_size, spatial_scale)


def ps_roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """Position-sensitive RoI align. This is `cvops.ps_roi_align`, and also takes a list of boxes.

    Args:
        input: The feature maps, of shape (N, C * ph * pw, H, W).
        boxes: A tensor of shape (K, 5), as (image index, x1, y1, x2, y2), or a list with one tensor
            of shape (L, 4) for each image.
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.
        sampling_ratio: The number of samples along each side of a bin. If it is not positive,
            each side gets its length in pixels, rounded up.

    Returns:
        A tensor of shape (K, C, ph, pw) in the dtype of `input`.

    Example:
        >>> input = torch.arange(16.0).view(1, 2, 2, 4)
        >>> ps_roi_align(input, [torch.tensor([[0.0, 0, 4, 2]])], (1, 2))
        tensor([[[[ 2.5000, 12.5000]]]])
    """
    return cvops.ps_roi_align(input, as_rois(boxes), output_size, spatial_scale, sampling_ratio)


def ps_roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Size, spatial_scale: float = 1.0
) -> Tensor:
    """Position-sensitive RoI pooling. This is `cvops.ps_roi_pool` with `skip_last=True`.

    Like torchvision's function, it never reads the map's last row or last column. Its gradient is
    the true derivative, so it differs from torchvision's for the bins that reach those pixels.

    Args:
        input: The feature maps, of shape (N, C * ph * pw, H, W).
        boxes: A tensor of shape (K, 5), as (image index, x1, y1, x2, y2), or a list with one tensor
            of shape (L, 4) for each image.
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.

    Returns:
        A tensor of shape (K, C, ph, pw) in the dtype of `input`.

    Example:
        >>> input = torch.arange(16.0).view(1, 2, 2, 4)
        >>> ps_roi_pool(input, [torch.tensor([[0.0, 0, 4, 2]])], (1, 2))
        tensor([[[[ 0.5000, 10.0000]]]])
    """
    return cvops.ps_roi_pool(input, as_rois(boxes), output_size, spatial_scale, skip_last=True)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Non-maximum suppression: drops each box that overlaps a kept, higher-scoring box too much.

    Args:
        boxes: The boxes, of shape (N, 4), as (x1, y1, x2, y2).
        scores: Their scores, of shape (N,). Equal scores keep their order, and NaN ranks highest.
        iou_threshold: A box is dropped if its IoU with a kept box is greater than this.

    Returns:
        The int64 indices of the kept boxes, in order of decreasing score.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]])
        >>> nms(boxes, torch.tensor([0.5, 0.9, 0.7]), 0.5)
        tensor([1, 2])
    """
    return _suppress(boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Non-maximum suppression within each class, so that a box suppresses only its own class.

    Args:
        boxes: The boxes, of shape (N, 4), as (x1, y1, x2, y2).
        scores: Their scores, of shape (N,).
        idxs: Their classes, of shape (N,).
        iou_threshold: A box is dropped if its IoU with a kept box is greater than this.

    Returns:
        The int64 indices of the kept boxes of all classes, in order of decreasing score.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5]])
        >>> batched_nms(boxes, torch.tensor([0.5, 0.9]), torch.tensor([0, 1]), 0.5)
        tensor([1, 0])
    """
    classes = idxs.unique(return_inverse=True)[1] if idxs.is_floating_point() else idxs
    return _suppress(boxes, scores, classes.to(boxes.device, torch.int64), iou_threshold)


def _suppress(boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    if boxes.is_cpu and boxes.dtype != torch.float64 and math.isfinite(threshold):
        # On the CPU, torchvision compares a float32 IoU with a double threshold. Rounding the
        # threshold down to float32 gives the same answers.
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
    """Deformable convolution: version 2 if `mask` is given, and otherwise version 1.

    The numbers of groups and of offset groups, G, follow from the shapes. Under autocast the
    convolution runs in float32, as torchvision's does.

    Args:
        input: The feature maps, of shape (N, C_in, H, W).
        offset: How far each kernel tap moves, of shape (N, 2 * G * kh * kw, H_out, W_out). Each tap
            has two consecutive channels, with y before x.
        weight: The filters, of shape (C_out, C_in / groups, kh, kw).
        bias: An optional bias, of shape (C_out,).
        stride: The stride, as an int or a pair.
        padding: The zero padding on each side, as an int or a pair.
        dilation: The spacing between kernel taps, as an int or a pair.
        mask: An optional factor for each tap, of shape (N, G * kh * kw, H_out, W_out).

    Returns:
        A tensor of shape (N, C_out, H_out, W_out) in the dtype of `input`.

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
    """Returns the five tensors as the operator takes them, then groups and offset groups."""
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
    """Moves zero offsets by the gap between -1 and the next float, to match torchvision's gradient.

    A newly initialised layer has zero offsets, so its taps in the padding lie at exactly -1. There
    torchvision's offset gradient is the slope into the map, while cvops' would be zero.
    """
    return offset.add(offset == 0, alpha=2.0 ** (-53 if offset.dtype == torch.float64 else -24))


class RoIAlign(nn.Module):
    """`roi_align` as a layer, with the arguments of `torchvision.ops.RoIAlign`.

    The layer has no parameters or buffers, so its state dict is empty.

    Args:
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.
        sampling_ratio: The number of samples along each side of a bin. If it is not positive,
            each side gets its length in pixels, rounded up.
        aligned: Whether pixel i covers the interval [i, i + 1). Otherwise it is the point i, and
            every box is at least one pixel high and wide.

    Shape:
        - input: (N, C, H, W).
        - rois: (K, 5), or a list with one (L, 4) tensor for each image.
        - output: (K, C, ph, pw).

    Example:
        >>> layer = RoIAlign(7, spatial_scale=1 / 16, sampling_ratio=2)
        >>> layer(torch.randn(1, 8, 20, 30), [torch.tensor([[40.0, 30, 200, 180]])]).shape
        torch.Size([1, 8, 7, 7])
    """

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
    """`roi_pool` as a layer, with the arguments of `torchvision.ops.RoIPool`.

    The layer has no parameters or buffers, so its state dict is empty.

    Args:
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.

    Shape:
        - input: (N, C, H, W).
        - rois: (K, 5), or a list with one (L, 4) tensor for each image.
        - output: (K, C, ph, pw).

    Example:
        >>> layer = RoIPool(7, spatial_scale=1 / 16)
        >>> layer(torch.randn(1, 8, 20, 30), [torch.tensor([[40.0, 30, 200, 180]])]).shape
        torch.Size([1, 8, 7, 7])
    """

    def __init__(self, output_size: Size, spatial_scale: float) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale")


class PSRoIAlign(nn.Module):
    """`ps_roi_align` as a layer, with the arguments of `torchvision.ops.PSRoIAlign`.

    The layer has no parameters or buffers, so its state dict is empty.

    Args:
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.
        sampling_ratio: The number of samples along each side of a bin. If it is not positive,
            each side gets its length in pixels, rounded up.

    Shape:
        - input: (N, C * ph * pw, H, W).
        - rois: (K, 5), or a list with one (L, 4) tensor for each image.
        - output: (K, C, ph, pw).

    Example:
        >>> layer = PSRoIAlign(7, spatial_scale=1 / 16, sampling_ratio=2)
        >>> layer(torch.randn(1, 10 * 49, 20, 30), [torch.tensor([[40.0, 30, 200, 180]])]).shape
        torch.Size([1, 10, 7, 7])
    """

    def __init__(self, output_size: Size, spatial_scale: float, sampling_ratio: int) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio = sampling_ratio

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale", "sampling_ratio")


class PSRoIPool(nn.Module):
    """`ps_roi_pool` as a layer, with the arguments of `torchvision.ops.PSRoIPool`.

    The layer has no parameters or buffers, so its state dict is empty.

    Args:
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.

    Shape:
        - input: (N, C * ph * pw, H, W).
        - rois: (K, 5), or a list with one (L, 4) tensor for each image.
        - output: (K, C, ph, pw).

    Example:
        >>> layer = PSRoIPool(7, spatial_scale=1 / 16)
        >>> layer(torch.randn(1, 10 * 49, 20, 30), [torch.tensor([[40.0, 30, 200, 180]])]).shape
        torch.Size([1, 10, 7, 7])
    """

    def __init__(self, output_size: Size, spatial_scale: float) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale")


class DeformConv2d(DeformConvLayer):
    """`deform_conv2d` as a layer, with the arguments of `torchvision.ops.DeformConv2d`.

    The state dict holds `weight`, of shape (out_channels, in_channels / groups, kh, kw), and `bias`
    if there is one. Both are initialised as in `nn.Conv2d`. The caller supplies the offsets, whose
    shape determines the number of offset groups, G.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the kernel, as an int or as (kh, kw).
        stride: The stride, as an int or a pair.
        padding: The zero padding on each side, as an int or a pair.
        dilation: The spacing between kernel taps, as an int or a pair.
        groups: The number of channel groups, as in `nn.Conv2d`.
        bias: Whether to add a learned bias.

    Shape:
        - input: (N, in_channels, H, W).
        - offset: (N, 2 * G * kh * kw, H_out, W_out).
        - mask: (N, G * kh * kw, H_out, W_out), or None.
        - output: (N, out_channels, H_out, W_out).

    Example:
        >>> layer = DeformConv2d(4, 6, 3, padding=1)
        >>> layer(torch.randn(1, 4, 8, 8), torch.zeros(1, 18, 8, 8)).shape
        torch.Size([1, 6, 8, 8])
        >>> list(layer.state_dict())
        ['weight', 'bias']
    """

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
