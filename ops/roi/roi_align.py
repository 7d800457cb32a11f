"""RoI align (He et al., "Mask R-CNN", 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.roi import _roi
from cvops.registry import Operator
from cvops.registry.tensors import Outline

__all__ = ["RoIAlign", "RoIAlignFunction", "roi_align"]


def _check(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
) -> None:
    _roi.check_boxes(input, rois, output_size, spatial_scale)
    _roi.check_sampling_ratio(sampling_ratio)
    if pool_mode not in ("avg", "max"):
        raise ValueError(f"pool_mode is {pool_mode!r}; expected 'avg' or 'max'")


def _saved(
    needs: list[bool],
    _: Tensor,
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
) -> tuple[Any, ...]:
    kept = input if pool_mode == "max" else Outline(input)
    return kept, rois, output_size, spatial_scale, sampling_ratio, pool_mode, aligned


_operator = Operator(
    "roi_align",
    "Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale, int sampling_ratio, "
    "str pool_mode, bool aligned",
    differentiable=("input",),
    feature_maps=("input",),
    check=_check,
    check_values=_roi.check_images,
    output=_roi.pooled_output,
    saves=_saved,
    multiply_adds=_roi.aligned_multiply_adds,
)


@_roi.not_torchvisions
def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: Literal["avg", "max"] = "avg",
    aligned: bool = True,
) -> Tensor:
    """Divides each box into bins, and pools a grid of bilinear samples in each bin.

    The arguments are mmcv's. For torchvision's, call `cvops.compat.torchvision.roi_align`.

    Args:
        input: (N, C, H, W).
        rois: (K, 5) as (image index, x1, y1, x2, y2). They get no gradient.
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        pool_mode: "avg" for the average of a bin's samples, or "max" for the largest. Samples more
            than a pixel off the map count as zeros.
        aligned: if true, pixel i covers the interval from i to i + 1, so its centre is at i + 0.5.
            If false, its centre is at i, and boxes are widened to at least one pixel.

    Returns:
        (K, C, ph, pw) in the dtype of `input`. Coordinates and sums are at least float32.

    Example:
        >>> import torch
        >>> input = torch.arange(8.0).view(1, 1, 2, 4)
        >>> roi_align(input, torch.tensor([[0.0, 0, 0, 4, 2]]), (1, 2))
        tensor([[[[2.5000, 4.5000]]]])
    """
    size = per_axis(output_size)
    return _operator(input, rois, size, spatial_scale, sampling_ratio, pool_mode, aligned)


class RoIAlignFunction:
    """mmcv's class form of `roi_align`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `input` (N, C, H, W), and `rois` (K, 5) as (image index, x1, y1, x2, y2).
        - Output: (K, C, ph, pw).

    State dict:
        None.

    Example:
        >>> import torch
        >>> input, box = torch.arange(8.0).view(1, 1, 2, 4), torch.tensor([[0.0, 0, 0, 4, 2]])
        >>> RoIAlignFunction.apply(input, box, (1, 2), 1.0, 0, "avg", True)
        tensor([[[[2.5000, 4.5000]]]])
    """

    apply = staticmethod(roi_align)


class RoIAlign(nn.Module):
    """Mask R-CNN's RoI align, which pools each box of a feature map to a fixed size.

    Each box is divided into bins, and each bin pools a grid of bilinear samples. This is
    `roi_align` as a layer.

    `out_size` and `sample_num` are deprecated names for `output_size` and `sampling_ratio`.

    Args:
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        pool_mode: "avg" for the average of a bin's samples, or "max" for the largest. Samples more
            than a pixel off the map count as zeros.
        aligned: if true, pixel i covers the interval from i to i + 1, so its centre is at i + 0.5.
            If false, its centre is at i, and boxes are widened to at least one pixel.
        use_torchvision: ignored. In mmcv it selects torchvision's kernel.

    Shape:
        - Input: `input` (N, C, H, W), and `rois` (K, 5) as (image index, x1, y1, x2, y2).
        - Output: (K, C, ph, pw).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> input, box = torch.arange(8.0).view(1, 1, 2, 4), torch.tensor([[0.0, 0, 0, 8, 4]])
        >>> RoIAlign((1, 2), spatial_scale=0.5)(input, box)  # the means of the map's two halves
        tensor([[[[2.5000, 4.5000]]]])
    """

    @_roi.accepts_old_keywords
    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        pool_mode: Literal["avg", "max"] = "avg",
        aligned: bool = True,
        use_torchvision: bool = False,
    ) -> None:
        super().__init__()
        self.output_size = per_axis(output_size)
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), int(sampling_ratio)
        self.pool_mode, self.aligned, self.use_torchvision = pool_mode, aligned, use_torchvision

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        grid = self.output_size, self.spatial_scale, self.sampling_ratio
        return roi_align(input, rois, *grid, self.pool_mode, self.aligned)

    def extra_repr(self) -> str:
        return describe(
            self, "output_size", "spatial_scale", "sampling_ratio", "pool_mode", "aligned"
        )
