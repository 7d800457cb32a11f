"""RoI align between two curves (Liu et al., "ABCNet", 2020)."""

from __future__ import annotations

import torch
from torch import Tensor, fx, nn

from cvops.ops.core._arguments import Size, describe, function_form, per_axis
from cvops.ops.roi import _roi
from cvops.ops.roi.roi_align_rotated import roi_align_rotated
from cvops.registry.checks import asserted

__all__ = ["BezierAlign", "BezierAlignFunction", "bezier_align"]


@fx.wrap
def bezier_align(
    input: Tensor,
    beziers: Tensor,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
) -> Tensor:
    """Averages an upright bin around each point of a grid between two cubic Bezier curves.

    A bin's height is a share of how far the curves climb, not of their distance, as in mmcv.

    Args:
        input: (N, C, H, W).
        beziers: (K, 17): the image index, the top's control points, and the bottom's backwards.
        output_size, spatial_scale, sampling_ratio, aligned: as for `roi_align`.

    Returns:
        (K, C, ph, pw) in input's dtype.

    Example:
        >>> top, bottom = [0.0, 0, 1, 0, 2, 0, 3, 0], [3.0, 1, 2, 1, 1, 1, 0, 1]
        >>> ramp = torch.arange(4.0).expand(1, 1, 2, 4)
        >>> bezier_align(ramp, torch.tensor([[0, *top, *bottom]]), (1, 3), aligned=False)
        tensor([[[[0., 1., 2.]]]])
    """
    size = per_axis(output_size)
    asserted(_roi.check_boxes)(input, beziers, size, spatial_scale, 17)
    (rows, columns), count = size, beziers.shape[0]
    beziers = beziers.detach().to(torch.promote_types(input.dtype, torch.float32))
    points = (beziers[:, 1:] * spatial_scale).view(count, 1, 1, 8, 2)
    v, u = (torch.arange(n, device=input.device).to(points.dtype)[:, None] / n for n in size)
    bernstein = (1 - u) ** 3, 3 * u * (1 - u) ** 2, 3 * u**2 * (1 - u), u**3
    top, bottom = (
        sum(x * points[..., i, :] for i, x in zip(order, bernstein))
        for order in (range(4), range(7, 3, -1))
    )
    centres = (1 - v[..., None]) * top + v[..., None] * bottom + (0 if aligned else 0.5)
    spans = torch.maximum(
        *((points[..., a, :] - points[..., b, :]).abs() for a, b in ((0, 3), (7, 4)))
    )
    # The sides are kept above zero, so that even a flat bin has a sample.
    sides = [spans[..., i : i + 1].clamp(min=1e-20 if aligned else 1) for i in range(2)]
    sides = [x / torch.full_like(x, n) for x, n in zip(sides, (columns, rows))]
    # Each bin becomes an unrotated box of its own, which is pooled to a single value.
    parts = beziers[:, None, None, :1], centres, *sides, torch.zeros_like(sides[0])
    bins = torch.cat([x.expand(count, rows, columns, -1) for x in parts], 3).flatten(0, 2)
    pooled = roi_align_rotated(input, bins, 1, 1.0, sampling_ratio)
    pooled = pooled.view(count, rows, columns, input.shape[1])
    return pooled.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)


BezierAlignFunction = function_form(bezier_align)


class BezierAlign(nn.Module):
    """`bezier_align` as a layer."""

    def __init__(
        self, output_size: Size, spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__()
        self.output_size, self.aligned = per_axis(output_size), aligned
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), int(sampling_ratio)

    def forward(self, input: Tensor, beziers: Tensor) -> Tensor:
        return bezier_align(
            input, beziers, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale", "sampling_ratio", "aligned")
